//! `pti directions import`.

use std::path::Path;

use crate::fetching::Host;
use crate::harness::{assert_has, finish, fixture, pti, tensor};

const IMPORT: &str = "directions import --model owner/name --image authors/image.pt";

#[test]
fn the_authors_files_convert_bit_for_bit_and_nothing_in_them_runs() {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("out");
    let shown = finish(pti(&format!("{IMPORT} --text authors/text.pt --out")).arg(&out), 0);
    assert_has(&shown, "owner/name");
    assert_has(&shown, "image_key 0.1, image_value 0.6, text_key 0.1, text_value 0.6");
    for name in ["image.key", "image.value", "text.key", "text.value"] {
        let bits = |file: &Path| Vec::from_iter(tensor(file, name).into_iter().map(f32::to_bits));
        assert_eq!(bits(&out), bits(Path::new("authors/expected.safetensors")));
    }
    assert!(!fixture("pickle-was-run").exists());
}

#[test]
fn another_kind_of_file_is_refused() {
    for (file, cause) in [
        ("answers.json", "it is not a PyTorch file"),
        ("families/qwen-vl/pytorch_model-00001-of-00002.bin", "it has no `keys`"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        assert_has(
            &finish(
                pti(&format!("{IMPORT} --text {file} --out")).arg(folder.path().join("out")),
                1,
            ),
            cause,
        );
    }
}

#[test]
fn a_file_may_be_a_url_whose_secrets_are_not_kept() {
    let host = Host::start();
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("out");
    let import = |path: &str, code| {
        finish(
            pti(&format!("{IMPORT} --text {} --overwrite --out", host.url(path))).arg(&out),
            code,
        )
    };
    let shown = import("text.pt?token=secret", 0);
    assert_has(&shown, &host.url("text.pt"));
    assert!(!shown.contains("secret"));
    assert_eq!(tensor(&out, "text.key"), tensor("authors/expected.safetensors", "text.key"));
    assert_has(&import("missing", 1), "404 Not Found");
    assert_has(&import("wide", 1), "it is not a PyTorch file");
}
