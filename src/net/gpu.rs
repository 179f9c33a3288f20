//! What a context needs in order to receive into GPU memory.

use super::Host;
use super::flush::Flusher;
use crate::settings::Environment;

pub struct Gpu {
    /// `None` if nothing can need a flush, or the user has turned flushes off.
    pub flusher: Option<Flusher>,
    /// From the variables by which NCCL chooses its protocols and marks LL and LL128 receives.
    marks: bool,
    collectives_poll: bool,
    sends_poll: bool,
}

impl Gpu {
    pub fn new(host: &Host) -> Self {
        let env = &host.settings().env;
        let wanted = !matches!(env.switch("NCCL_GDR_FLUSH_DISABLE"), Ok(Some(true)));
        let fabric = host.devices().fabric().filter(|_| wanted);
        Self {
            flusher: fabric.map(|fabric| Flusher::new(fabric, host.settings().peer_timeout)),
            ..Self::from_env(env)
        }
    }

    /// A value that cannot be read counts as the one that needs more care.
    fn from_env(env: &Environment) -> Self {
        let protocols = env
            .text("NCCL_PROTO")
            .unwrap_or_default()
            .to_ascii_lowercase();
        Self {
            flusher: None,
            marks: matches!(
                env.switch("NCCL_NET_OPTIONAL_RECV_COMPLETION"),
                Ok(None | Some(true))
            ),
            collectives_poll: !matches!(&*protocols, "simple" | "^ll,ll128" | "^ll128,ll"),
            sends_poll: !matches!(
                env.switch("NCCL_ALLOC_P2P_NET_LL_BUFFERS"),
                Ok(None | Some(false))
            ),
        }
    }

    /// Whether a kernel may be polling a receive of `count` buffers that NCCL has not marked so.
    /// It marks only single buffers, and only if the table's version `can_mark`.
    pub fn may_poll_unmarked(&self, can_mark: bool, count: usize) -> bool {
        match count {
            1 => !(can_mark && self.marks) && (self.collectives_poll || self.sends_poll),
            _ => self.sends_poll,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_mark_is_believed_only_where_nccl_would_have_set_it() {
        let polls = |setting: (&str, &str), can_mark, count| {
            Gpu::from_env(&Environment::from_iter([setting])).may_poll_unmarked(can_mark, count)
        };
        assert!(!polls(("", ""), true, 1) && !polls(("", ""), false, 2));
        assert!(polls(("", ""), false, 1));
        assert!(!polls(("NCCL_PROTO", "Simple"), false, 1));
        assert!(polls(("NCCL_NET_OPTIONAL_RECV_COMPLETION", "0"), true, 1));
        assert!(polls(("NCCL_ALLOC_P2P_NET_LL_BUFFERS", "1"), true, 2));
    }
}
