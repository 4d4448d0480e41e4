//! Quantised checkpoints, and rounding at load, against PyTorch and each format's own library.

use std::collections::BTreeMap;
use std::path::Path;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::families::{cases, copy_files, serve};
use crate::harness::{Case, Server, assert_has, finish, fixture, pti, tokens_of, with};

const FORMATS: [&str; 9] = [
    "awq",
    "gptq",
    "gptq-reordered",
    "gptq-v2-8",
    "compressed-4",
    "compressed-4-zeros",
    "compressed-int8",
    "compressed-fp8",
    "fp8",
];
const LAYER: &str = "model.text_model.layers.0.mlp.down_proj";

type Tensors = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

#[derive(Deserialize)]
struct Format {
    config: Value,
    case: Case,
}

fn read_tensors(path: &Path) -> Tensors {
    let bytes = std::fs::read(path).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
    tensors
        .map(|(name, view)| (name, (view.dtype(), view.shape().into(), view.data().into())))
        .collect()
}

/// The wide checkpoint with a format's layers. `change` gets its tensors and its quantisation's config.
fn checkpoint(format: &str, change: impl FnOnce(&mut Tensors, &mut Value)) -> (TempDir, Case) {
    let folder = tempfile::tempdir().unwrap();
    copy_files("families/wide", folder.path());
    let [weights, config] =
        ["model.safetensors", "config.json"].map(|name| folder.path().join(name));
    let described = std::fs::read(fixture(format!("quantized/{format}.json"))).unwrap();
    let mut described: Format = serde_json::from_slice(&described).unwrap();
    let mut tensors = read_tensors(&weights);
    let layers = read_tensors(&fixture(format!("quantized/{format}.safetensors")));
    for name in layers.keys() {
        tensors.remove(&format!("{}.weight", name.rsplit_once('.').unwrap().0));
    }
    tensors.extend(layers);
    change(&mut tensors, &mut described.config);
    let views = tensors.iter().map(|(name, (dtype, shape, data))| {
        (name, TensorView::new(*dtype, shape.clone(), data).unwrap())
    });
    safetensors::serialize_to_file(views, None, &weights).unwrap();
    let plain = std::fs::read_to_string(&config).unwrap().parse().unwrap();
    std::fs::write(
        config,
        with(&plain, json!({"quantization_config": described.config})).to_string(),
    )
    .unwrap();
    (folder, described.case)
}

fn start(folder: &TempDir, flags: &str) -> Server {
    Server::start(pti(&format!("serve --port 0 {flags} --model")).arg(folder.path())).unwrap()
}

fn refusal(format: &str, change: impl FnOnce(&mut Tensors, &mut Value)) -> String {
    finish(pti("serve --port 0 --model").arg(checkpoint(format, change).0.path()), 1)
}

#[test]
fn each_format_gives_the_tokens_of_its_own_librarys_weights() {
    let mut same = 0;
    for format in FORMATS {
        let (folder, case) = checkpoint(format, |_, _| ());
        case.assert_agrees(&start(&folder, "--dtype f32").chat(&case.request()), 0.005, format);
        let request = with(&case.request(), json!({"top_logprobs": 5}));
        same += case.assert_follows(&start(&folder, "--dtype auto").chat(&request), 0.6, format);
    }
    assert!(same >= 2 * FORMATS.len(), "{same}");
}

#[test]
fn a_block_may_be_given_as_text() {
    let as_text = |_: &mut Tensors, config: &mut Value| {
        config["config_groups"]["group_0"]["weights"]["block_structure"] = "24x128".into();
    };
    let (folder, case) = checkpoint("compressed-fp8", as_text);
    case.assert_agrees(&start(&folder, "--dtype f32").chat(&case.request()), 0.005, "as text");
}

#[test]
fn rounding_strays_further_with_fewer_bits() {
    let divergence = |model: &Path, flags: &str| {
        let photos = "pictures/one.png pictures/two.png pictures/wide.png";
        let mut command = pti(&format!("fidelity --tokens 24 {flags} {photos} --model"));
        let printed = finish(command.arg(model), 0);
        printed
            .lines()
            .find_map(|line| line.split_once("mean KL "))
            .unwrap()
            .1
            .parse::<f64>()
            .unwrap()
    };
    let wide = |flags| divergence(&fixture("families/wide"), flags);
    let [eight, four, portable] =
        ["--dtype int8", "--dtype int4", "--dtype int4 --kernels portable"].map(wide);
    // Random weights magnify an error far more than trained ones.
    assert!(eight < 0.05 && 3.0 * eight < four && four < 1.0, "{eight} and {four}");
    assert!((four / portable - 1.0).abs() < 0.3, "{four} and {portable}");

    let (bytes, _) = checkpoint("gptq-v2-8", |_, _| ());
    let [stored, rounded] = ["auto", "int4"].map(|dtype| {
        divergence(bytes.path(), &format!("--dtype {dtype} --original families/wide"))
    });
    assert!(stored < 0.05 && 3.0 * stored < rounded, "{stored} and {rounded}");
}

#[test]
fn the_shift_the_check_and_drafts_work_in_four_bits() {
    let request = cases("wide")["steered"].request();
    let [drafting, plain] =
        ["on", "off"].map(|drafts| serve("wide", &format!("--dtype int4 --speculate {drafts}")));
    assert_has(&drafting.startup_log, "dtype=\"int4\"");
    let ids = |server: &Server, request: &Value| {
        Vec::from_iter(tokens_of(&server.chat(request)).into_iter().map(|token| token.0))
    };
    let expected = ids(&plain, &request);
    // Later answers are drafted from the first.
    (0..3).for_each(|_| assert_eq!(ids(&drafting, &request), expected));
    assert_ne!(ids(&plain, &with(&request, json!({"pti": false}))), expected);
    crate::verify::assert_doubted_words_are_never_sent(&drafting, &request);
}

#[test]
fn a_quantised_copy_is_recognised_and_a_fine_tuned_one_is_not() {
    let work = tempfile::tempdir().unwrap();
    let file = work.path().join("own").display().to_string();
    let labels = "--instances extract/instances.json --captions extract/captions.json";
    finish(
        &mut pti(&format!("extract --model families/wide --images pictures {labels} --out {file}")),
        0,
    );
    let is_doubted = |folder: TempDir| {
        start(&folder, &format!("--directions {file}")).startup_log.contains("was made with")
    };

    let embeddings = "model.text_model.embed_tokens.weight";
    let in_f16 = |tensors: &mut Tensors, _: &mut Value| {
        let (dtype, _, data) = tensors.get_mut(embeddings).unwrap();
        for bytes in data.as_chunks_mut().0 {
            *bytes = half::f16::from_f32(half::bf16::from_le_bytes(*bytes).into()).to_le_bytes();
        }
        *dtype = Dtype::F16;
    };
    assert!(!is_doubted(checkpoint("awq", in_f16).0));
    assert!(is_doubted(
        checkpoint("awq", |tensors, _| tensors.get_mut(embeddings).unwrap().2[1] ^= 0x80).0
    ));
    let with_an_adapter = |tensors: &mut Tensors, config: &mut Value| {
        (*tensors, *config) =
            (read_tensors(&fixture("families/wide/model.safetensors")), Value::Null);
        tensors.get_mut("model.text_model.layers.0.self_attn.v_proj.weight").unwrap().2[0] ^= 1;
    };
    assert!(is_doubted(checkpoint("awq", with_an_adapter).0));
}

#[test]
fn every_tensor_of_a_layer_that_is_missing_or_too_small_is_named() {
    for format in FORMATS {
        let layers = read_tensors(&fixture(format!("quantized/{format}.safetensors")));
        for name in layers.keys().filter(|name| name.starts_with(LAYER)) {
            let halved = refusal(format, |tensors, _| {
                let (_, shape, data) = tensors.get_mut(name).unwrap();
                data.truncate(data.len() / shape[0] * (shape[0] / 2));
                shape[0] /= 2;
            });
            assert_has(&halved, "layers.0.mlp");
            let is_optional =
                name.ends_with("weight_shape") || format == "gptq" && name.ends_with("g_idx");
            if !is_optional {
                assert_has(&refusal(format, |tensors, _| _ = tensors.remove(name)), "layers.0.mlp");
            }
        }
    }
}

#[test]
fn values_that_cannot_be_right_are_refused() {
    for (format, tensor, bytes, cause) in [
        ("gptq", "g_idx", &[99][..], "names a group that it lacks"),
        ("fp8", "weight", &[0x7f], "holds NaN"),
        ("awq", "scales", &[0, 0x7c], "NaN or infinite"),
    ] {
        let spoil = |tensors: &mut Tensors, _: &mut Value| {
            tensors.get_mut(&format!("{LAYER}.{tensor}")).unwrap().2[..bytes.len()]
                .copy_from_slice(bytes);
        };
        assert_has(&refusal(format, spoil), cause);
    }
    assert_has(&refusal("fp8", |_, config| *config = Value::Null), "is quantised");
    assert_has(&refusal("awq", |_, config| config["group_size"] = 32.into()), "would fit the rest");
}

#[test]
fn another_quantisation_is_named_before_its_weights_are_read() {
    for (format, changes, cause) in [
        ("awq", json!({"quant_method": "bitsandbytes"}), "quantised with bitsandbytes"),
        ("awq", json!({"version": "gemv"}), "its layout is gemv"),
        ("gptq", json!({"bits": 3}), "it has 3 bits"),
        ("gptq", json!({"checkpoint_format": "marlin"}), "its layout is marlin"),
        ("fp8", json!({"fmt": "e5m2"}), "its floats are e5m2"),
        ("compressed-4", json!({"format": "nvfp4-pack-quantized"}), "its layout is nvfp4"),
        ("compressed-4", json!({"transform_config": {"config_groups": {}}}), "transforms"),
    ] {
        let (folder, _) = checkpoint(format, |_, config| *config = with(config, changes));
        std::fs::remove_file(folder.path().join("model.safetensors")).unwrap();
        assert_has(&finish(pti("serve --port 0 --model").arg(folder.path()), 1), cause);
    }
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("model-Q4_K_M.gguf");
    std::fs::write(&file, "GGUF").unwrap();
    for model in [folder.path(), &file, Path::new("someone/model-GGUF:Q4_0")] {
        assert_has(&finish(pti("serve --port 0 --model").arg(model), 1), "it is in GGUF");
    }
}

#[test]
fn a_fit_learns_through_quantised_weights() {
    let (desk, (folder, _)) = (crate::fit::desk(40), checkpoint("awq", |_, _| ()));
    let model = format!("--model {} --dtype int4", folder.path().display());
    let flags = "--detail low --max-tokens 20 --images photos --rounds 1 --out mine.safetensors";
    assert_has(&desk.run(&format!("fit {model} {flags}"), 0), "40/40 passes");
    let directions = read_tensors(&desk.path("mine.safetensors"));
    assert!(directions["text.value"].2.iter().any(|&byte| byte != 0));
}
