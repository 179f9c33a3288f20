//! A block's header, which says how each plane is coded, and the cursors over encoded bytes.

use crate::Malformed;

/// The first byte of a block. Another format takes another number.
const CODEC: u8 = 1;
pub const MAX_WIDTH: usize = 8;
pub const MAX_STAGES: usize = 4;
/// A stage's symbols fit one vector look-up.
pub const MAX_BITS: usize = 4;

#[derive(Default)]
pub struct Header {
    /// Bytes in an element: 1, 2, 4 or 8.
    pub width: usize,
    /// Bit `i` says that planes `2i` and `2i + 1` have exchanged their top bits. That brings the
    /// exponent of a bf16 or an fp32 into one plane, and puts the sign with the mantissa.
    pub exchanged: u8,
    pub planes: [Plane; MAX_WIDTH],
}

/// With no stages, a plane is copied.
#[derive(Clone, Copy, Default)]
pub struct Plane {
    /// Bits of each byte that are sent as they are, and cleared before the first stage.
    pub verbatim: u8,
    pub depth: usize,
    pub stages: [Stage; MAX_STAGES],
}

#[derive(Clone, Copy, Default)]
pub struct Stage {
    /// The length of a code. With 0 there is one symbol, and the escapes' positions are listed.
    pub bits: usize,
    /// The byte for each code. Code 0 is the escape.
    pub symbols: [u8; 1 << MAX_BITS],
}

/// How many symbols a stage with codes of `bits` has.
pub fn symbols(bits: usize) -> usize {
    ((1 << bits) - 1).max(1)
}

impl Plane {
    pub fn stages(&self) -> &[Stage] {
        &self.stages[..self.depth]
    }
}

impl Header {
    pub fn planes(&self) -> &[Plane] {
        &self.planes[..self.width]
    }

    /// The bits that plane `index` has exchanged with its neighbour.
    pub fn exchanged_bits(&self, index: usize) -> u8 {
        (self.exchanged >> (index / 2)) << 7
    }

    pub fn write(&self, out: &mut Writer<'_>) -> Option<()> {
        out.put(&[CODEC, self.width as u8, self.exchanged])?;
        for plane in self.planes() {
            out.put(&[plane.verbatim, plane.depth as u8])?;
            for stage in plane.stages() {
                out.put(&[stage.bits as u8])?;
                out.put(&stage.symbols[1..=symbols(stage.bits)])?;
            }
        }
        Some(())
    }

    pub fn read(input: &mut Reader<'_>) -> Result<Self, Malformed> {
        let [CODEC, width @ (1 | 2 | 4 | 8), exchanged] = input.array()? else {
            return Err(Malformed);
        };
        if exchanged >> (width / 2) != 0 {
            return Err(Malformed);
        }
        let (width, mut planes) = (width.into(), [Plane::default(); MAX_WIDTH]);
        for plane in &mut planes[..width] {
            [plane.verbatim] = input.array()?;
            plane.depth = input.up_to(MAX_STAGES)?;
            for stage in &mut plane.stages[..plane.depth] {
                stage.bits = input.up_to(MAX_BITS)?;
                let count = symbols(stage.bits);
                stage.symbols[1..=count].copy_from_slice(input.take(count)?);
            }
        }
        Ok(Self {
            width,
            exchanged,
            planes,
        })
    }
}

/// The room that is left. Running out of it means that the block does not shrink.
pub struct Writer<'a>(pub &'a mut [u8]);

impl<'a> Writer<'a> {
    pub fn take(&mut self, len: usize) -> Option<&'a mut [u8]> {
        self.0.split_off_mut(..len)
    }

    pub fn put(&mut self, bytes: &[u8]) -> Option<()> {
        self.take(bytes.len())?.copy_from_slice(bytes);
        Some(())
    }
}

/// The bytes that are left.
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn take(&mut self, len: usize) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..len).ok_or(Malformed)
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        self.take(N)?.try_into().map_err(|_| Malformed)
    }

    fn up_to(&mut self, most: usize) -> Result<usize, Malformed> {
        let value = self.array::<1>()?[0].into();
        (value <= most).then_some(value).ok_or(Malformed)
    }
}
