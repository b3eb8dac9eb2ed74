//! Looks at a model without loading it.

use plimsoll_model::{Model, Task};
use plimsoll_plan::Sizing;
use plimsoll_protocol::{Failure, Inspected};

use plimsoll_checkpoint::fingerprint::{compare, fingerprint};
use plimsoll_checkpoint::{eos_tokens, files, read_model};
use plimsoll_text::ChatTemplate;

use crate::{ModelSource, Wanted};

/// Finds the model's config, commit or fingerprint, and size. No weights are downloaded.
/// A folder must have the weights for `task`, and is refused if its files are not the `pinned` ones.
pub fn inspect(source: &ModelSource, pinned: Option<&str>, task: Option<Task>) -> Result<Inspected, Failure> {
    let (snapshot, listing) = match source.fetch(Wanted::Listing, &mut |_| {}) {
        Ok(snapshot) => (snapshot, Ok(())),
        Err(failure) if failure.reason.is_transient() => return Err(failure),
        Err(flaw) => (source.fetch(Wanted::Config, &mut |_| {})?, Err(flaw)),
    };
    let folder = &snapshot.folder;
    let Model { mut config, vocab, .. } = read_model(folder)?;
    eos_tokens(folder, vocab)?;
    let size = listing.and_then(|()| match source {
        ModelSource::Hub(_) | ModelSource::Store(_) => Ok(snapshot.remote_bytes),
        ModelSource::Folder(_) => {
            let (model, weights) = plimsoll_checkpoint::open(folder, &Sizing { task, ..Sizing::default() })?;
            config = model.config;
            ChatTemplate::read(folder)?;
            // Loading a large tokenizer would take more memory than an inspect Job has.
            let tokenizer = folder.join(files::TOKENIZER);
            files::read_text(&tokenizer)?.map(|_| weights.size()).ok_or_else(|| files::missing(&tokenizer))
        }
    });
    let is_sound_folder = size.is_ok() && matches!(source, ModelSource::Folder(_));
    let fingerprint = is_sound_folder.then(|| fingerprint(folder)).transpose()?;
    fingerprint.iter().zip(pinned).try_for_each(|(found, pinned)| compare(folder, found, pinned))?;
    let disk_bytes = size.clone().unwrap_or_default();
    Ok(Inspected { config, commit: snapshot.commit, fingerprint, disk_bytes, flaw: size.err() })
}
