//! What earlier workers found, in a file of the kernel cache that is named after all that the timings depend on.

use std::collections::BTreeMap;
use std::path::Path;

use crate::compile::{Unit, cache};
use crate::error::Result;
use crate::gemm::Blas;
use crate::step::decoder::Decoder;
use crate::step::launch::Kernels;
use crate::tuning::variants::{Operation, Variant};

/// The name of the fastest variant, by operation and rows. With none, time ran out, and a restart is not to try again.
type Entries = BTreeMap<String, Option<String>>;

pub(super) struct Cache<'a> {
    decoder: &'a Decoder,
    folder: Option<&'a Path>,
    file: String,
    entries: Entries,
    has_changed: bool,
}

impl<'a> Cache<'a> {
    pub(super) fn open(decoder: &'a Decoder, folder: Option<&'a Path>) -> Result<Self> {
        let Kernels { gpu, program, formats, .. } = &decoder.kernels;
        let (shape, has_peers) = ((&program.params, program.cache, program.experts().next()), decoder.peers.is_some());
        let setting = format!("{gpu} {} {} {shape:?} {formats:?} {has_peers}", gpu.multiprocessors(), Blas::version()?);
        let units: String = Unit::needed(program, *formats, gpu.card().capability).map(|it| it.file_name()).collect();
        let file = format!("choices-{}", cache::digest([&*setting, &*units]));
        let read = || serde_json::from_slice(&cache::read(folder?, &file)?).ok();
        Ok(Self { decoder, folder, entries: read().unwrap_or_default(), file, has_changed: false })
    }

    /// Whether it has been tried, and if so what was fastest.
    pub(super) fn get(&self, operation: Operation, rows: usize) -> Option<Option<Variant>> {
        let Some(name) = self.entries.get(&key(operation, rows))? else { return Some(None) };
        let mut candidates = self.decoder.candidates(operation, rows).into_iter();
        candidates.find(|&variant| self.decoder.name(operation, variant) == *name).map(Some)
    }

    pub(super) fn set(&mut self, operation: Operation, rows: usize, fastest: Option<Variant>) {
        let name = fastest.map(|variant| self.decoder.name(operation, variant));
        self.has_changed |= self.entries.insert(key(operation, rows), name.clone()) != Some(name);
    }

    pub(super) fn save(self) {
        let contents = serde_json::to_vec(&self.entries).expect("the keys are strings");
        if let Some(folder) = self.folder.filter(|_| self.has_changed)
            && let Err(error) = cache::write(folder, &self.file, &contents)
        {
            tracing::warn!("a restart will tune again, since {} cannot be written: {error}", folder.display());
        }
    }
}

fn key(operation: Operation, rows: usize) -> String {
    format!("{operation} {rows}")
}
