//! Every time that a session waits for, and why it is that long. All are measured on a clock that
//! stands still while this process does not run.

use std::time::Duration;

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// So long, and so many round trips of the path with its queues. An eighth of that time is already
/// meant for them.
#[derive(Clone, Copy)]
pub struct Timer(pub Duration, pub u32);

// Dialling.
/// A connection that the peer's kernel has not taken is made anew, from another port: the
/// kernel's own retries back off too far.
pub const CONNECT: Timer = Timer(ms(600), 4);
/// The same for the first tries of a control connection, once the round trip is known. One lost
/// packet must not hand the session to a lesser path.
pub const QUICK_CONNECT: Timer = Timer(ms(50), 4);
/// A request that the peer's kernel has acknowledged is given up: the reply may be what is lost.
pub const REPLY: Timer = Timer(ms(10_000), 8);
/// Lesser paths start this long after the best, so that a healthy one is alone.
pub const HEAD_START: Timer = Timer(ms(200), 2);
/// A path that has answered waits for a better one that is still connecting. A connection must
/// also last this long to rule out something that accepts and resets.
pub const GRACE: Timer = Timer(ms(25), 1);
/// A better path that is connected keeps the others waiting for its process to answer.
pub const SLOW_PEER: Timer = Timer(ms(1000), 4);
/// The same for a first connection, when a whole job may be queueing at that port.
pub const CROWDED_PEER: Timer = Timer(ms(10_000), 4);
/// The end that did not initiate the session redials later, so that requests seldom cross.
pub const DEFER: Timer = Timer(ms(10), 1);
/// Two sessions initiated from opposite ends within this time become one.
pub const CROSSING: Duration = ms(1000);

/// A race between paths ends once one has carried so many probes and so long has passed.
pub const RACE: [(u32, Timer); 3] = [
    (8, Timer(ms(0), 0)),
    (3, Timer(ms(300), 0)),
    (1, Timer(ms(3000), 0)),
];

/// The pause after so many failures in a row: short at first, since most are a single reset.
pub fn backoff(failures: u32) -> Duration {
    ms(match failures {
        0..6 => 1 << failures,
        6..100 => 40,
        _ => 200,
    })
}

// Liveness.
/// How often the kernel is asked about links that have work, and about idle ones.
pub const SAMPLE: [Duration; 2] = [ms(100), ms(400)];
/// The same just after large messages have stopped: nothing else would see a lane's reset.
pub const SAMPLE_LANES: Duration = ms(15);
/// One of the kernel's retransmissions has gone unanswered. New connections try each path, so that
/// it is known by the next what the silence means.
pub const SUSPICION: Timer = Timer(ms(300), 3);
/// Two have, and the links may be replaced.
pub const SILENCE: Timer = Timer(ms(700), 5);
/// Six or more have. A congested path does that to a healthy flow only once in a long while.
pub const CONGESTED_SILENCE: Timer = Timer(ms(13_000), 64);
/// A congested path gets several tries at a connection before traffic leaves it.
pub const CONGESTED_HEAD_START: Timer = Timer(ms(2500), 16);
/// A path counts as congested for this long after it has shown so.
pub const CONGESTION: Duration = ms(10_000);
/// A process that was stopped gets this long to read its links again.
pub const CATCH_UP: Timer = Timer(ms(2000), 4);
/// Ports that all stay closed mean a dead process, and not a firewall that is being reloaded.
pub const REFUSAL: Timer = Timer(ms(500), 4);
/// The same while some other path does not answer: that one may be in a short outage.
pub const PARTIAL_REFUSAL: Duration = ms(4000);
/// A proxy takes a connection for a dead process too, and closes it sooner than this.
pub const HANG_UP: Timer = Timer(ms(250), 2);

// Failover and fail-back.
/// Loss is measured over at least this long, and twice, so that one burst moves nothing.
pub const LOSS_WINDOW: Timer = Timer(ms(1000), 4);
/// The pause between tries of a path that is not needed at once.
pub const PROBE_PAUSE: Duration = ms(600);
/// A probe takes three round trips, and a lost packet adds a fourth and the kernel's 200 ms.
pub const CLEAN_PROBE: Duration = ms(150);
/// A path that has failed is avoided for the first time, doubled at each relapse up to the second.
pub const HOLD_OFF: (Duration, Duration) = (ms(1000), ms(60_000));

// Lanes.
/// With no lane by then, large messages take the control stream until there is one.
pub const FIRST_LANE: Timer = Timer(ms(250), 5);
/// The pause after either end had no room for a lane.
pub const NO_ROOM: Duration = ms(2000);

// Fabric links.
/// For the kernel to find the next hop; it gives up sooner itself.
pub const FABRIC_CONNECT: Duration = ms(5000);
/// A link that has not echoed by then does not work, unless the peer has not looked at it.
pub const ECHO: Timer = Timer(ms(1000), 4);
/// Once some link has echoed, better ones get this long to follow.
pub const ECHO_GRACE: Timer = Timer(ms(300), 2);
/// The pause between rounds grows from the first to the second while nothing changes.
pub const FABRIC_RETRY: (Duration, Duration) = (ms(2000), ms(30_000));
/// A move onto the fabric that can make no TCP connection is called off.
pub const FABRIC_SWITCH: Timer = Timer(ms(4000), 8);
/// Fabric links that are lost sooner, with no message through, were of no use.
pub const FABRIC_BRIEF: Duration = ms(5000);
/// A NIC's own retries take half a minute. An idle link is pinged as often.
pub const FABRIC_SILENCE: Timer = Timer(ms(1000), 6);

// Closing.
/// A session without comms is kept for the next one.
pub const IDLE: Timer = Timer(ms(100), 2);
/// It waits longer for its first, and for the peer to acknowledge that the last has closed.
pub const UNUSED: Timer = Timer(ms(10_000), 8);
