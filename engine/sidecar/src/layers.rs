//! Holds the imports to the diagram in `lib.rs`.

use std::path::Path;

/// Lowest first. Those in one row do not know each other.
const LAYERS: [&[&str]; 11] = [
    &["error"],
    &["keys"],
    &["config"],
    &["text"],
    &["request"],
    &["budget"],
    &["link"],
    &["replica"],
    &["answer", "supervisor"],
    &["dialect"],
    &["http"],
];

fn source_under(path: &Path) -> String {
    match path.read_dir() {
        Ok(entries) => entries.map(|entry| source_under(&entry.unwrap().path())).collect(),
        Err(_) => std::fs::read_to_string(path.with_extension("rs")).unwrap_or_default(),
    }
}

#[test]
fn a_layer_imports_only_from_those_below_it() {
    for (row, layers) in LAYERS.iter().enumerate() {
        for layer in *layers {
            let source = source_under(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(layer));
            assert!(!source.is_empty(), "there is no layer {layer}");
            for path in source.split("crate::").skip(1) {
                let used = path.split([':', ';']).next().unwrap();
                assert!(used == *layer || LAYERS[..row].concat().contains(&used), "{layer} imports from {used}");
            }
        }
    }
}
