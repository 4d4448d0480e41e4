//! What a GPU and its driver must be. Otherwise the first kernel would fail with a bare error code,
//! after the model's download.

use candle_core::{Result, bail};

const LEAST_CAPABILITY: (i32, i32) = (8, 0);

/// Both versions are as CUDA counts them: 12040 is 12.4.
pub fn check_driver(driver: u32, toolkit: u32) -> Result<()> {
    let dotted = |version: u32| format!("{}.{}", version / 1000, version % 1000 / 10);
    if driver < toolkit {
        bail!(
            "the driver is for CUDA {}, and this build needs {}. Update the driver, or build with an older toolkit",
            dotted(driver),
            dotted(toolkit)
        );
    }
    Ok(())
}

pub fn check_capability((major, minor): (i32, i32)) -> Result<()> {
    if (major, minor) < LEAST_CAPABILITY {
        bail!(
            "it has compute capability {major}.{minor}, and 8.0 or later is needed, as from an A100 or an RTX 30 on"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_gpu_or_driver_is_named() {
        let refusal = |result: Result<()>| result.unwrap_err().to_string();
        assert!(refusal(check_capability((7, 5))).contains("compute capability 7.5"));
        assert!(
            refusal(check_driver(12040, 13000)).contains("CUDA 12.4, and this build needs 13.0")
        );
        assert!(check_capability((8, 0)).and(check_capability((12, 0))).is_ok());
        assert!(check_driver(13000, 13000).and(check_driver(13010, 12080)).is_ok());
    }
}
