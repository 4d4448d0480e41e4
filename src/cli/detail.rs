//! A picture's `detail` as the value of a flag.

use clap::builder::PossibleValue;

use crate::prompt::Detail;

impl clap::ValueEnum for Detail {
    fn value_variants<'a>() -> &'a [Self] {
        &[Self::Low, Self::High, Self::Auto]
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        let (name, help) = match self {
            Self::Low => ("low", "One tile, or 512 x 512 pixels"),
            Self::High => ("high", "As many tiles as the model's own processor makes"),
            Self::Auto => ("auto", "Tiles at about the picture's own size"),
            Self::Pixels { .. } => return None,
        };
        Some(PossibleValue::new(name).help(help))
    }
}
