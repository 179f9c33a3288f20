//! Where a large message is cut.

use crate::protocol::LINE;
use crate::protocol::frame::Piece;

/// How to cut messages for lanes: into `shares` pieces, if each then is within `sizes`.
#[derive(Clone, Copy, Debug)]
pub struct Cut {
    pub shares: usize,
    pub sizes: (usize, usize),
    /// The kernel paces each lane to its part of the path, so a message is quickest on all.
    pub paced: bool,
}

impl Cut {
    /// How many pieces `rest`, which ends a message, makes.
    pub(crate) fn count(&self, rest: &Piece) -> usize {
        let (size, rest) = (rest.size.get() as usize, rest.len.get() as usize);
        let shares = self.shares.min(size / self.sizes.0);
        ((rest * shares + size / 2) / size).max(rest.div_ceil(self.sizes.1))
    }

    pub(crate) fn first(&self, rest: &Piece) -> usize {
        let len = rest.len.get() as usize;
        len.div_ceil(self.count(rest))
            .next_multiple_of(LINE)
            .min(len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The pieces of a message, with the shares that hold as each is cut.
    fn lengths(
        size: usize,
        sizes: (usize, usize),
        mut shares: impl FnMut() -> usize,
    ) -> Vec<usize> {
        let mut rest = Piece::default();
        rest.size.set(size as u32);
        rest.len = rest.size;
        let next = || {
            let cut = Cut {
                shares: shares(),
                paced: false,
                sizes,
            };
            let len = (rest.len.get() > 0).then(|| cut.first(&rest))?;
            rest.len -= len as u32;
            Some(len)
        };
        std::iter::from_fn(next).collect()
    }

    #[test]
    fn a_message_is_cut_evenly_and_leaves_no_crumbs_when_the_shares_change() {
        const SIZES: (usize, usize) = (64 << 10, 512 << 10);
        assert_eq!(lengths(100 << 10, SIZES, || 6), [100 << 10]);
        assert_eq!(lengths(256 << 10, SIZES, || 6), [64 << 10; 4]);
        assert_eq!(lengths(2 << 20, SIZES, || 1), [512 << 10; 4]);
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let size = rng.usize(SIZES.0..4 << 20);
            let pieces = lengths(size, SIZES, || rng.usize(1..8));
            assert_eq!(pieces.iter().sum::<usize>(), size);
            assert!(pieces.iter().rev().skip(1).all(|len| len % LINE == 0));
            assert!(
                pieces
                    .iter()
                    .all(|len| (SIZES.0 / 2..=SIZES.1).contains(len)),
                "{pieces:?}"
            );
        }
    }
}
