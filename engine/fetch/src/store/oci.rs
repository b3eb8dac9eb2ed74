//! An image in a registry: a ModelPack, with a layer for each file, or a modelcar, with the model in `/models`.

use std::net::IpAddr;
use std::ops::Range;

use docker_credential::{CredentialRetrievalError, DockerCredential};
use oci_client::client::{BlobResponse, ClientConfig, ClientProtocol, current_platform_resolver};
use oci_client::errors::{OciDistributionError as Error, OciErrorCode as Code};
use oci_client::manifest::{ImageIndexEntry, OciDescriptor};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, RegistryOperation};
use plimsoll_plan::Bytes;
use plimsoll_protocol::{Failure, Reason, StoreModel};
use tokio::runtime::Runtime;

use super::archive::{Archive, Compression};
use super::{Body, Contents, Object, Store, is_read, unavailable};
use crate::cache::setting;
use crate::network::{CONNECT_TIMEOUT, STALL_TIMEOUT, USER_AGENT, causes};
use crate::retry::{Failed, Retry};

/// Where ModelPack, its drafts and ORAS name a layer's file.
const FILE_ANNOTATIONS: [&str; 3] =
    ["org.cncf.model.filepath", "org.cnai.model.filepath", "org.opencontainers.image.title"];
const MODELCAR_ROOT: &str = "models/";

pub(super) struct Image<'a> {
    model: &'a StoreModel,
    reference: Reference,
    auth: RegistryAuth,
    client: Client,
    runtime: Runtime,
}

impl<'a> Image<'a> {
    pub(super) fn new(
        model: &'a StoreModel,
        registry: &str,
        repository: &str,
        tag: &Option<String>,
        runtime: Runtime,
    ) -> Result<Self, Failure> {
        let reference = match model.digest() {
            Some(digest) => Reference::with_digest(registry.into(), repository.into(), digest.into()),
            None => Reference::with_tag(registry.into(), repository.into(), tag.clone().unwrap_or("latest".into())),
        };
        // Weights are the same on every processor.
        let any_platform =
            |all: &[ImageIndexEntry]| current_platform_resolver(all).or(Some(all.first()?.digest.clone()));
        let client = Client::try_from(ClientConfig {
            protocol: if is_plain_http(registry) { ClientProtocol::Http } else { ClientProtocol::Https },
            platform_resolver: Some(Box::new(any_platform)),
            read_timeout: Some(STALL_TIMEOUT),
            connect_timeout: Some(CONNECT_TIMEOUT),
            user_agent: USER_AGENT,
            ..ClientConfig::default()
        });
        let client = client.map_err(|error| unavailable(format!("cannot set up TLS: {}", causes(&error))))?;
        Ok(Self { model, reference, auth: credentials(registry)?, client, runtime })
    }

    /// `what` is a file's name, a layer's, or "the manifest".
    fn refusal(&self, what: &str, error: Error) -> Failed {
        let (model, registry, words) = (self.model, self.reference.registry(), causes(&error));
        let code = if let Error::RegistryError { envelope, .. } = &error { envelope.errors.first() } else { None };
        let (reason, problem) = match (&error, code.map(|it| &it.code)) {
            (Error::UnauthorizedError { .. } | Error::AuthenticationFailure(_), _)
            | (Error::ServerError { code: 403, .. }, _)
            | (_, Some(Code::Denied | Code::Unauthorized)) => {
                let given = if self.auth == RegistryAuth::Anonymous { "no credentials" } else { "the credentials" };
                (
                    Reason::ModelAccessDenied,
                    format!("access to {what} of {model} was denied, with {given} for {registry}"),
                )
            }
            (_, Some(Code::BlobUnknown)) => (Reason::InvalidModel, format!("{model} has lost {what}")),
            (Error::ImageManifestNotFoundError(_) | Error::ServerError { code: 404, .. }, _)
            | (_, Some(Code::ManifestUnknown | Code::NameUnknown | Code::NameInvalid | Code::NotFound)) => {
                (Reason::ModelNotFound, format!("{what} of {model} was not found"))
            }
            (Error::ManifestParsingError(_) | Error::UnsupportedMediaTypeError(_), _)
            | (Error::UnsupportedSchemaVersionError(_), _) => {
                (Reason::InvalidModel, format!("cannot read {what} of {model}: {words}"))
            }
            _ => return Retry::WithBackoff.on(unavailable(format!("cannot fetch {what} of {model}: {words}"))),
        };
        Failure::new(reason, problem).into()
    }

    fn add(&self, contents: &mut Contents, layer: &OciDescriptor) -> Result<(), Failure> {
        let (kind, digest) = (layer.media_type.as_str(), &layer.digest);
        let (Some(_), Some(blob), Ok(size)) =
            (self.model.at(digest), digest.strip_prefix("sha256:"), layer.size.try_into())
        else {
            let problem = format!("{} has a layer with no SHA-256 or no size: {digest:?}", self.model);
            return Err(Failure::new(Reason::InvalidModel, problem));
        };
        let object = |name| Object { name, version: digest.clone(), blob: blob.into(), size: Bytes(size) };
        let file = FILE_ANNOTATIONS.iter().find_map(|key| layer.annotations.as_ref()?.get(*key));
        let file = file.map(|name| name.trim_start_matches("./"));
        let compression = match kind.rsplit_once(".tar") {
            Some((_, "")) => Some(Compression::None),
            Some((_, "+gzip" | ".gzip")) => Some(Compression::Gzip),
            Some((_, "+zstd" | ".zstd")) => Some(Compression::Zstd),
            _ => None,
        };
        let is_of_model = kind.contains(".model.");
        // ORAS calls a plain file a tar. Tools that put one file into each layer of a modelcar name it as well.
        let is_mislabelled = !is_of_model && file.is_some() && compression == Some(Compression::None) && {
            !layer.annotations.iter().flatten().any(|(key, _)| key.starts_with("olot."))
        };
        match (compression.filter(|_| !is_mislabelled), file) {
            _ if kind.contains(".model.dataset.") || kind.contains(".model.doc.") => {}
            (Some(compression), _) => {
                let root = if is_of_model { "" } else { MODELCAR_ROOT };
                contents.archives.push(Archive { object: object(format!("the layer {digest}")), compression, root });
            }
            (None, Some(name)) if is_read(name) => contents.files.push(object(name.into())),
            (None, name) => contents.other_names.extend(name.map(Into::into)),
        }
        Ok(())
    }
}

/// As in Docker, a registry on this machine needs no TLS.
fn is_plain_http(registry: &str) -> bool {
    let host = registry.split(':').next().unwrap_or_default();
    let listed = setting("PLIMSOLL_INSECURE_REGISTRIES").unwrap_or_default();
    let is_local = host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback());
    is_local || listed.split(',').any(|it| it.trim() == registry)
}

/// From a pull secret's text, or else from what `docker login` saved.
fn credentials(registry: &str) -> Result<RegistryAuth, Failure> {
    use CredentialRetrievalError::*;
    let given = setting("DOCKER_AUTH_CONFIG");
    let found = match &given {
        Some(text) => docker_credential::get_credential_from_reader(text.as_bytes(), registry),
        None => docker_credential::get_credential(registry),
    };
    let problem = match found {
        Ok(DockerCredential::UsernamePassword(name, password)) => return Ok(RegistryAuth::Basic(name, password)),
        Ok(DockerCredential::IdentityToken(_)) => "they are an identity token: use a name and a password".into(),
        // A helper that has none fails, and its output may be secret.
        Err(NoCredentialConfigured | HelperFailure { .. }) => return Ok(RegistryAuth::Anonymous),
        Err(ConfigNotFound | ConfigReadError | HelperCommunicationError) if given.is_none() => {
            return Ok(RegistryAuth::Anonymous);
        }
        Err(error) => error.to_string(),
    };
    Err(Failure::new(Reason::ModelAccessDenied, format!("the credentials for {registry} cannot be used: {problem}")))
}

impl Store for Image<'_> {
    fn list(&self) -> Result<Contents, Failed> {
        let Self { client, reference, auth, .. } = self;
        let pulled = self.runtime.block_on(async {
            // The pull would swallow this error, and go on with no token.
            client.auth(reference, auth, RegistryOperation::Pull).await?;
            client.pull_image_manifest(reference, auth).await
        });
        let (manifest, digest) = pulled.map_err(|error| self.refusal("the manifest", error))?;
        let digest = self.model.digest().map_or(digest, Into::into);
        if self.model.at(&digest).is_none() {
            return Err(unavailable(format!("the registry gave {} the digest {digest:?}", self.model)).into());
        }
        let mut contents = Contents { digest, ..Contents::default() };
        manifest.layers.iter().rev().try_for_each(|layer| self.add(&mut contents, layer))?;
        Ok(contents)
    }

    fn open(&self, object: &Object, range: Range<u64>) -> Result<(Body, u64), Failed> {
        // By its digest alone: a descriptor's `urls` would let an image send us anywhere.
        let (digest, length) = (object.version.as_str(), range.end - range.start);
        let pull = self.client.pull_blob_stream_partial(&self.reference, digest, range.start, Some(length));
        match self.runtime.block_on(pull).map_err(|error| self.refusal(&object.name, error))? {
            BlobResponse::Partial(body) => Ok((body.stream, range.start)),
            BlobResponse::Full(body) => Ok((body.stream, 0)),
        }
    }

    fn runtime(&self) -> &Runtime {
        &self.runtime
    }
}
