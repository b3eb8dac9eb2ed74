//! `plimsoll plan`.

use plimsoll_tests::program::{plimsoll, run};
use serde_json::Value;

const LLAMA: &str = "plan tests/models/llama-3-8b-instruct";
const LLAMA_70B: &str = "plan tests/models/llama-3.1-70b-instruct-awq";
const YI: &str = "plan tests/models/yi-6b-200k";

#[test]
fn the_table_shows_what_fits() {
    insta::assert_snapshot!(
        run(&mut plimsoll(&format!("{LLAMA} --device-memory 23.68Gi --host-memory 4Gi"))).success()
    );
}

#[test]
fn the_table_shows_what_does_not_fit_and_what_would() {
    let refused = run(&mut plimsoll(&format!("{YI} --gpu-type T4 --host-memory 4Gi --max-context 200000")));
    assert_eq!(refused.code, 3);
    insta::assert_snapshot!(refused.stdout);
}

#[test]
fn the_json_has_the_contracts_fields() {
    insta::assert_snapshot!(run(&mut plimsoll(&format!("{LLAMA} --json --device cpu --host-memory 20Gi"))).success());
}

#[test]
fn a_70b_model_in_awq_on_four_l4s_has_more_cache_than_tgi_advertised() {
    let flags = "--json --gpus 4 --device-memory 22.06Gi --host-memory 16Gi --max-context 17500";
    let plan: Value = run(&mut plimsoll(&format!("{LLAMA_70B} {flags}"))).success().parse().unwrap();
    assert!(plan["limits"]["kvTokens"].as_u64().unwrap() > 134_902, "{plan:#}");
    assert_eq!(plan["diskBytes"].as_u64().unwrap() >> 30, 37);

    // An a100-40gb would hold the weights, and a context of a few hundred tokens.
    let on_one: Value =
        run(&mut plimsoll(&format!("{LLAMA_70B} --json --gpu-type l4 --host-memory 16Gi"))).stdout.parse().unwrap();
    assert_eq!(on_one["suggestions"][0], "--gpu-type l40s");
}

#[test]
fn compare_shows_the_fewest_of_each_card_that_fit() {
    let compare = |flags| run(&mut plimsoll(&format!("{LLAMA_70B} --compare --max-context 17500 {flags}")));
    let cards: Vec<Value> = serde_json::from_str(&compare("--json").success()).unwrap();
    let fewest = |name: &str| cards.iter().find(|card| card["gpuType"] == name).unwrap()["gpus"].clone();
    assert_eq!([fewest("t4"), fewest("l4"), fewest("a100-40gb"), fewest("h100")], [4, 4, 2, 1]);

    let table = compare("--gpus 1").success();
    let row = |name: &str| table.lines().find(|line| line.starts_with(name)).unwrap();
    assert!(row("l4 ").ends_with("too little device memory") && row("h100").contains(" 17,500 "), "{table}");
    assert_eq!(compare("--gpus 1 --kv-tokens 9000000").code, 3);
    assert!(!compare("--kv-dtype bf16").success().contains("t4"));
    compare("--gpus 3").assert_refused(2, "among [1, 2, 4, 8]");
    compare("--gpu-type l4").assert_refused(2, "cannot be used with");
}

#[test]
fn an_8b_model_fits_a_t4_in_int8() {
    let on_t4 = |flags| run(&mut plimsoll(&format!("{LLAMA} --gpu-type t4 --host-memory 4Gi {flags}")));
    assert!(on_t4("").stdout.contains("\n  --quantize int8 "));
    assert!(on_t4("--quantize int8").success().contains("on disk, rounded to int8 in memory"));
    let plan: Value = on_t4("--quantize int8 --json").success().parse().unwrap();
    assert!(plan["quantize"] == "int8" && plan["limits"]["kvTokens"].as_u64().unwrap() > 32_000, "{plan:#}");

    let compared: Value =
        run(&mut plimsoll(&format!("{LLAMA} --compare --json --quantize int8"))).success().parse().unwrap();
    assert!(compared[0]["gpuType"] == "t4" && compared[0]["gpus"] == 1, "{compared:#}");
    run(&mut plimsoll(&format!("{LLAMA_70B} --quantize int8"))).assert_refused(2, "already quantised");
}

#[test]
fn each_suggestion_can_be_pasted_in() {
    let refused = run(&mut plimsoll(&format!("{LLAMA} --json --gpu-type t4 --host-memory 1Gi")));
    let plan: Value = refused.stdout.parse().unwrap();
    assert_eq!((refused.code, &plan["fits"]), (3, &Value::Bool(false)));
    let suggestions = plan["suggestions"].as_array().unwrap();
    assert!(!suggestions.is_empty());
    for suggestion in suggestions {
        run(&mut plimsoll(&format!("{LLAMA} --gpu-type t4 --host-memory 1Gi {}", suggestion.as_str().unwrap())))
            .success();
    }
}

#[test]
fn bad_input_exits_with_2_and_names_the_flag() {
    for (flags, words) in [
        ("--host-memory 16", "'--host-memory <SIZE>': \"16\" is less than 1Mi"),
        ("--device-memory 0", "'--device-memory <SIZE>': a size cannot be zero"),
        ("--host-memory 8GB", "not a size"),
        ("--kv-tokens 0", "kv-tokens is 0"),
        ("--threads 0", "threads is 0"),
        ("--max-context 9000", "at most 8,192"),
        ("--gpu-type k80", "one of t4,"),
        ("--gpus 3 --gpu-type l4", "among [1, 2, 4, 8]"),
    ] {
        run(&mut plimsoll(&format!("{LLAMA} {flags}"))).assert_refused(2, words);
    }
    run(&mut plimsoll(&format!("{LLAMA}/config.json"))).assert_refused(2, "give the folder");
}
