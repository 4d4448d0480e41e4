//! `pti check`.

use std::io::Write;

use anyhow::{Result, ensure};
use candle_core::DType;

use super::device::DeviceArgs;
use crate::kernels::{self, Arithmetic, check};

#[derive(clap::Args)]
pub struct Args {
    /// Leave out the shapes of real models, and keep the small, awkward ones
    #[arg(long)]
    quick: bool,

    #[command(flatten)]
    device: DeviceArgs,
}

pub fn run(args: Args) -> Result<()> {
    let placement = args.device.placement()?;
    let device = placement.open()?;
    let mut out = std::io::stdout();
    let floats = [DType::BF16, DType::F16, DType::F32].map(Arithmetic::Float);
    let arithmetics = placement
        .arithmetic(&device)?
        .map_or([&floats[..], &[Arithmetic::Int8]].concat(), |chosen| vec![chosen]);
    let mut checks = 0;
    let mut failures = 0;
    let mut row = |[kernels, dtype, operation, shape, error, limit, result]: [&str; 7]| {
        writeln!(
            out,
            "{kernels:<12} {dtype:<5} {operation:<17} {shape:<46} {error:>8} {limit:>7}  {result}"
        )
    };
    row(["kernels", "type", "operation", "shape", "error", "limit", "result"])?;
    for arithmetic in arithmetics {
        for kernels in kernels::tuned(&device, arithmetic, placement.threads)? {
            for outcome in check::survey(&*kernels, !args.quick)? {
                let (error, result) = match &outcome.error {
                    Ok(error) => (
                        format!("{error:.1e}"),
                        if outcome.passes() { "ok" } else { "MISMATCH" }.into(),
                    ),
                    Err(error) => ("-".into(), format!("FAILED: {error}")),
                };
                let operation = format!("{:?}", outcome.operation);
                let limit = format!("{:.0e}", outcome.tolerance);
                row([
                    kernels.name(),
                    arithmetic.name(),
                    &operation,
                    &outcome.shape,
                    &error,
                    &limit,
                    &result,
                ])?;
                checks += 1;
                failures += usize::from(!outcome.passes());
            }
        }
    }
    ensure!(failures == 0, "{failures} of {checks} checks failed");
    match checks {
        0 => writeln!(out, "There are no tuned kernels for this device and type.")?,
        _ => writeln!(out, "All {checks} checks passed.")?,
    }
    Ok(())
}
