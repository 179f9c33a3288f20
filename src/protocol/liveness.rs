//! When to give up on a peer. The evidence comes from its kernel, never from its threads, so a
//! process that is late or stopped is waited for without limit.

use std::time::{Duration, Instant};

/// A link that has owed an acknowledgement for this long is replaced, if another can be made.
pub const SILENCE: Duration = Duration::from_millis(700);
/// A closed port means a dead process once it has stayed closed this long. Until then it may be
/// a firewall that resets everything for a moment.
const REFUSAL: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// Its host answers, and says that it is gone.
    Dead,
    /// Nothing has got through for this long.
    Unreachable(Duration),
}

#[derive(Debug, Default)]
pub struct Liveness {
    unreachable_since: Option<Instant>,
    refused_since: Option<Instant>,
}

impl Liveness {
    /// The peer's kernel holds a connection of ours and answers on it.
    pub fn reached(&mut self) {
        *self = Self::default();
    }

    /// No connection to the peer has worked since `since`.
    pub fn unreachable(&mut self, since: Instant) {
        self.unreachable_since.get_or_insert(since);
    }

    /// An address that is known to be the peer's turned us away. Returns whether that is news.
    pub fn refused(&mut self, now: Instant) -> bool {
        let news = self.refused_since.is_none();
        self.refused_since.get_or_insert(now);
        news
    }

    /// Our own thread was `late`. A port that it did not try meanwhile may have opened.
    pub fn overslept(&mut self, late: Duration) {
        self.refused_since = self.refused_since.map(|since| since + late);
    }

    /// Its process has answered after all.
    pub fn not_refused(&mut self) {
        self.refused_since = None;
    }

    pub fn is_reachable(&self) -> bool {
        self.unreachable_since.is_none()
    }

    pub fn verdict(&self, now: Instant, timeout: Duration) -> Option<Loss> {
        let age = |since: Option<Instant>| since.map(|since| now.saturating_duration_since(since));
        if age(self.refused_since).is_some_and(|age| age >= REFUSAL) {
            return Some(Loss::Dead);
        }
        age(self.unreachable_since)
            .filter(|&age| age >= timeout)
            .map(Loss::Unreachable)
    }
}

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
pub struct Futility {
    epoch: Option<(Marks, Instant)>,
    /// For each mark, how many epochs in a row have left it where it was, and how long they took.
    wasted: [(u32, Duration); 2],
}

impl Futility {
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
        let (mut futility, start) = (Futility::default(), Instant::now());
        (0..100).find(|&epoch| {
            let ((control, bulk), now) =
                (marks(epoch), start + Duration::from_secs(epoch * seconds));
            futility
                .begin_epoch(Marks { control, bulk }, now, TIMEOUT)
                .is_some()
        })
    }

    #[test]
    fn either_kind_of_link_can_be_futile() {
        assert_eq!(gives_up(1, |epoch| (7, Some(epoch))), Some(30));
        assert_eq!(gives_up(1, |epoch| (epoch, Some(7))), Some(30));
        assert_eq!(gives_up(1, |epoch| (epoch, None)), None);
        assert_eq!(gives_up(1, |epoch| (epoch / 20, Some(epoch / 29))), None);
    }

    #[test]
    fn our_own_delay_does_not_make_a_refusal_last() {
        let (mut liveness, start) = (Liveness::default(), Instant::now());
        liveness.refused(start);
        liveness.overslept(REFUSAL);
        let verdicts = [1, 2].map(|n| liveness.verdict(start + n * REFUSAL, TIMEOUT));
        assert_eq!(verdicts, [None, Some(Loss::Dead)]);
    }

    #[test]
    fn one_long_wait_does_not_use_up_the_time() {
        assert_eq!(gives_up(3600, |_| (7, None)), Some(15));
    }
}
