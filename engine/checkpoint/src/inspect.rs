//! Looks at a model without loading it.

use plimsoll_protocol::{Failure, Inspected};

use crate::{ChatTemplate, ModelConfig, ModelSource, Wanted, files};

/// Finds the model's shape, commit and size. No weights are downloaded.
pub fn inspect(source: &ModelSource) -> Result<Inspected, Failure> {
    let (snapshot, listing) = match source.fetch(Wanted::Listing, &mut |_| {}) {
        Ok(snapshot) => (snapshot, Ok(())),
        Err(failure) if failure.reason.is_transient() => return Err(failure),
        Err(flaw) => (source.fetch(Wanted::Config, &mut |_| {})?, Err(flaw)),
    };
    let folder = &snapshot.folder;
    let mut shape = ModelConfig::read(folder)?.shape;
    let size = listing.and_then(|()| match source {
        ModelSource::Hub(_) => Ok(snapshot.hub_bytes),
        ModelSource::Folder(_) => {
            let (config, weights) = crate::open(folder)?;
            shape = config.shape;
            ChatTemplate::read(folder)?;
            // Loading a large tokenizer would take more memory than an inspect Job has.
            let tokenizer = folder.join(files::TOKENIZER);
            files::read_text(&tokenizer)?.map(|_| weights.size()).ok_or_else(|| files::missing(&tokenizer))
        }
    });
    Ok(Inspected { shape, commit: snapshot.commit, disk_bytes: size.clone().unwrap_or_default(), flaw: size.err() })
}
