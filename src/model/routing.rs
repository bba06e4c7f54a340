//! What a rank's part in a dispatch or a combine says about the load of its experts.

use super::op;
use cclscope_capture::Op;
use cclscope_capture::hooked::Tokens;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Routing {
    /// Only the GPU knew how many tokens the rank was sent. The operation's size is that of the rank's own tokens.
    Hidden,
    /// The operation's size is that of the tokens that the rank was sent.
    Counted(Tokens),
}

impl Routing {
    /// The size of the tokens that the work before the operation was done on: the rank's own before a dispatch, and
    /// its experts' before a combine.
    pub fn work_bytes(&self, op: Op) -> Option<u64> {
        let Routing::Counted(tokens) = self else { return None };
        let count = if op == op::COMBINE { tokens.for_experts } else { tokens.own };
        Some(u64::from(count) * u64::from(tokens.token_bytes))
    }
}
