//! `pti check` and `pti bench`.

use serde_json::Value;

use crate::harness::{assert_has, finish, fixture, pti};

#[test]
fn every_tuned_kernel_of_this_machine_passes_its_checks() {
    let table = finish(&mut pti("check --quick --threads 3"), 0);
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        for part in
            ["Product", "Norm", "TowerAttention", "DecodeAttention", "Shift", "checks passed"]
        {
            assert_has(&table, part);
        }
    }
    assert!(!table.contains("MISMATCH"));
}

fn bench(model: &std::path::Path, flags: &str) -> String {
    let mut command = pti(&format!("bench --tokens 3 --repeats 2 --clients 1,3 {flags} --model"));
    let output = command.arg(model).output().unwrap();
    assert!(output.status.success(), "{model:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn bench_reports_each_number_of_clients() {
    let table = bench(&fixture("tiny"), "");
    assert_has(&table, "steered / unsteered");
    assert_has(&table, "with a schema / plain");
    let report: Value = bench(&fixture("tiny"), "--json").parse().unwrap();
    assert_eq!([&report["rows"][0]["clients"], &report["rows"][1]["clients"]], [1, 3]);
    for figure in [
        "first_token_ms",
        "stream_tokens_per_second",
        "total_tokens_per_second",
        "steered_to_unsteered",
        "logprobs_to_plain",
        "schema_to_plain",
    ] {
        let [min, median, max] =
            ["min", "median", "max"].map(|key| report["rows"][1][figure][key].as_f64().unwrap());
        assert!(0.0 < min && min <= median && median <= max, "{report}");
    }
}

#[test]
fn bench_needs_only_a_config() {
    let families = [
        "llava-hub",
        "qwen-vl",
        "deepseek-1.3b-port",
        "deepseek-7b-port",
        "qwen2.5-vl-hub",
        "qwen3-vl",
    ];
    for model in
        families.map(|family| format!("families/{family}")).into_iter().chain(["tiny".into()])
    {
        let folder = tempfile::tempdir().unwrap();
        std::fs::copy(fixture(model).join("config.json"), folder.path().join("config.json"))
            .unwrap();
        assert_has(
            &bench(folder.path(), "--random-weights --max-image-pixels 1600"),
            "with random weights",
        );
    }
}

#[test]
fn random_weights_point_from_deepseeks_original_to_its_port() {
    let command = "bench --random-weights --model families/deepseek-1.3b-original";
    assert_has(&finish(&mut pti(command), 1), "Use deepseek-community's port");
}

#[test]
fn fidelity_finds_no_gap_in_f32_and_a_small_one_in_int8() {
    let divergences = |dtype| {
        let flags = "--model tiny --directions directions/first.safetensors --tokens 20 pictures/wide.png pictures/tall.png";
        let report = finish(&mut pti(&format!("fidelity --device cpu --dtype {dtype} {flags}")), 0);
        Vec::from_iter(
            report.lines().filter_map(|line| line.split_once("mean KL ")?.1.parse::<f64>().ok()),
        )
    };
    assert_eq!(divergences("f32"), [0.0, 0.0]);
    let [plain, steered] = divergences("int8")[..] else { panic!("there are not two figures") };
    assert!(
        plain != steered && [plain, steered].iter().all(|kl| (1e-5..0.02).contains(kl)),
        "{plain} {steered}"
    );
}
