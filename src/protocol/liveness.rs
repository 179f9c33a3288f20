//! Whether what a session sends is getting through.

use std::time::{Duration, Instant};

/// How far a session has got with what it sends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Marks {
    /// In the control stream, which always owes the first frame of an epoch.
    pub control: u64,
    /// With large messages, if some are on their way.
    pub bulk: Option<u64>,
}

/// Notices connections that keep opening and keep carrying nothing, as when large packets are
/// dropped or a firewall objects to what they hold.
#[derive(Debug, Default)]
pub struct WastedEpochs {
    epoch: Option<(Marks, Instant)>,
    /// For each mark, how many epochs in a row have left it where it was, and how long they took.
    wasted: [(u32, Duration); 2],
}

impl WastedEpochs {
    /// Enough to have tried smaller packets and another route.
    const EPOCHS: u32 = 5;
    /// The rest of a longer epoch may have been spent waiting for a stopped peer.
    const LONGEST: Duration = Duration::from_secs(2);

    fn unmoved(&self, now: Marks) -> [bool; 2] {
        self.epoch.map_or([false; 2], |(then, _)| {
            [
                then.control == now.control,
                now.bulk.is_some() && then.bulk == now.bulk,
            ]
        })
    }

    /// Whether something has been owed since this epoch began, and none of it has arrived.
    pub fn is_stuck(&self, marks: Marks) -> bool {
        self.unmoved(marks).contains(&true)
    }

    /// Returns for how long epochs have been in vain, once that is `timeout`.
    pub fn begin_epoch(
        &mut self,
        marks: Marks,
        now: Instant,
        timeout: Duration,
    ) -> Option<Duration> {
        let unmoved = self.unmoved(marks);
        let (_, began) = self.epoch.replace((marks, now))?;
        let lasted = now.saturating_duration_since(began).min(Self::LONGEST);
        for (wasted, unmoved) in self.wasted.iter_mut().zip(unmoved) {
            *wasted = if unmoved {
                (wasted.0 + 1, wasted.1 + lasted)
            } else {
                Default::default()
            };
        }
        let hopeless =
            |&(epochs, time): &(u32, Duration)| epochs >= Self::EPOCHS && time >= timeout;
        self.wasted.into_iter().find(hopeless).map(|(_, time)| time)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(30);

    /// The epoch at which it gives up, if each lasts `seconds`.
    fn gives_up(seconds: u64, marks: impl Fn(u64) -> (u64, Option<u64>)) -> Option<u64> {
        let (mut wasted, start) = (WastedEpochs::default(), Instant::now());
        (0..100).find(|&epoch| {
            let ((control, bulk), now) =
                (marks(epoch), start + Duration::from_secs(epoch * seconds));
            wasted
                .begin_epoch(Marks { control, bulk }, now, TIMEOUT)
                .is_some()
        })
    }

    #[test]
    fn either_kind_of_link_can_be_wasted() {
        assert_eq!(gives_up(1, |epoch| (7, Some(epoch))), Some(30));
        assert_eq!(gives_up(1, |epoch| (epoch, Some(7))), Some(30));
        assert_eq!(gives_up(1, |epoch| (epoch, None)), None);
        assert_eq!(gives_up(1, |epoch| (epoch / 20, Some(epoch / 29))), None);
    }

    #[test]
    fn one_long_wait_does_not_use_up_the_time() {
        assert_eq!(gives_up(3600, |_| (7, None)), Some(15));
    }
}
