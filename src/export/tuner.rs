//! The configuration file of NCCL's example tuner.

use super::units::percent;
use crate::analysis::bandwidth::tuning::Rule;
use std::io::{self, Write};

pub const PRESET_WARNING: &str = "NCCL's example tuner gives one channel to every collective that no row matches. Delete \
                                  the line `*nChannels = 1;` from its plugin.c, unless the rows cover all that the job calls";

/// The tuner reads lines of up to 255 characters, so each comment stays shorter.
pub fn write(rules: &[Rule], out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "# For NCCL's example tuner, as NCCL_TUNER_CONFIG_FILE. All ranks must have the same file.")?;
    writeln!(out, "# {PRESET_WARNING}.")?;
    writeln!(out, "# 0 channels leaves their number to NCCL, and -1 would keep that one channel.")?;
    writeln!(out, "# collective,least bytes,most bytes,algorithm,protocol,channels,nodes,ranks")?;
    for Rule { subject, bytes, choice, saving } in rules {
        match saving {
            Some(saving) => writeln!(out, "# Takes at least {} less time than NCCL's choice.", percent(*saving))?,
            None => writeln!(out, "# NCCL's own choice at the nearest measured size, to keep its channels.")?,
        }
        let hosts = subject.hosts.map_or(-1, i64::from);
        let sizes = format!("{},{}", bytes.start(), bytes.end());
        writeln!(out, "{},{sizes},{},{},0,{hosts},{}", subject.op, choice.algorithm, choice.protocol, subject.ranks)?;
    }
    Ok(())
}
