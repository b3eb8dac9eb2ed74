//! The checked-in copies of the definition are what the types generate.

use std::path::Path;

#[test]
fn no_copy_of_the_definition_has_drifted() {
    let generated = plimsoll_operator::definition_yaml();
    assert!(!generated.contains("{{"), "Helm would read this as a template's action");

    let repository = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let read = |file: &str| std::fs::read_to_string(repository.join(file)).unwrap();
    assert!(read("crds/modeldeployments.plimsoll.dev.yaml") == generated, "crds/ is out of date: run make crds");
    let page = "docs/reference/modeldeployment.md";
    assert!(read(page) == plimsoll_operator::reference_markdown(), "{page}: run make crds");
    assert!(read("charts/plimsoll/templates/crd.yaml").contains(&generated), "the chart's CRD: run make crds");
}
