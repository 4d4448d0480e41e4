//! The examples in `--help`.

pub const OF_ALL: &str = "Examples:
  pti caption photo.jpg
  pti serve
  pti eval chair --images photos --instances instances.json --out run
  pti help serve";

pub const SERVE: &str = "Examples:
  pti serve
  pti serve --model HuggingFaceTB/SmolVLM-256M-Instruct
  pti serve --host 0.0.0.0 --api-key your-key --directions mine.safetensors
  pti serve --config pti.toml";

pub const CAPTION: &str = "Examples:
  pti caption photo.jpg
  pti caption photos --verify rewrite --out captions.csv
  pti caption photos --prompt 'What is on the table?' --out answers.jsonl
  pti caption receipts --schema receipt.json --out receipts.csv";

pub const VERIFY: &str = "Examples:
  pti verify photos
  pti verify captions.csv --images photos --out audit.csv";

pub const FIT: &str = "Examples:
  pti fit --images photos --out mine.safetensors
  pti fit --images photos --instances instances.json --captions captions.json --out mine.safetensors
  pti fit --images photos --from smolvlm-500m-fitted-2 --leave-alone scans --out mine.safetensors";

pub const EXTRACT: &str = "Examples:
  pti extract --images photos --instances instances.json --captions captions.json --out mine.safetensors
  pti extract --images photos --labels yolo-labels --names classes.txt --out mine.safetensors
  pti extract --method vti --images photos --pairs pairs.jsonl --out vti.safetensors";

pub const EVAL: &str = r#"Examples:
  pti eval chair --images photos --out run
  pti eval chair --images photos --instances instances.json --directions mine.safetensors --out run
  pti eval chair --images photos --instances instances.json --arm '{"pti": false, "verify": "rewrite"}' --out run
  pti eval fields --images receipts --fields labels.jsonl --out run
  pti eval pope --images photos --questions coco_pope_random.json --url http://127.0.0.1:8000 --out run
  pti eval chair --instances instances.json --answers captions.jsonl --out run"#;

pub const TUNE: &str = "Examples:
  pti tune --images photos --save tuned.safetensors --out search
  pti tune --images photos --instances instances.json --directions mine.safetensors --out search
  pti tune --images photos --instances instances.json --calibrate --save calibration.json --out marks
  pti tune --images receipts --fields labels.jsonl --calibrate --save calibration.json --out marks";

pub const DIRECTIONS: &str = "Examples:
  pti directions show smolvlm-500m-fitted-2
  pti directions random mine.safetensors";

pub const BENCH: &str = "Examples:
  pti bench --clients 1,8 --detail high";

pub const FIDELITY: &str = "Examples:
  pti fidelity --dtype int8 one.jpg two.jpg";

pub const COMPLETIONS: &str = "Examples:
  pti completions bash > ~/.pti.bash && echo '. ~/.pti.bash' >> ~/.bashrc
  pti completions fish > ~/.config/fish/completions/pti.fish";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_example_parses() {
        for line in [
            OF_ALL,
            SERVE,
            CAPTION,
            VERIFY,
            FIT,
            EXTRACT,
            EVAL,
            TUNE,
            DIRECTIONS,
            BENCH,
            FIDELITY,
            COMPLETIONS,
        ]
        .iter()
        .flat_map(|text| text.lines().skip(1))
        {
            let words = shlex::split(line.split(" > ").next().unwrap()).unwrap();
            let refusal = crate::cli::parser().try_get_matches_from(words).err();
            assert!(refusal.is_none_or(|refusal| !refusal.use_stderr()), "{line}");
        }
    }
}
