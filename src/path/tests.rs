//! The control against models of links.

use super::*;

const TICK: Duration = Duration::from_millis(4);
const GBIT: f64 = 1.25e8;

struct Model {
    path: Path,
    now: Instant,
    means: Means,
    /// Bytes a second: of the link, of each flow, and of payload when the cores compress.
    link: f64,
    flow: f64,
    cores: f64,
    distance: Duration,
    ratio: f64,
    interactive: bool,
    small: u64,
    rng: fastrand::Rng,
}

impl Model {
    fn new(link: f64) -> Self {
        Self {
            path: Path::default(),
            now: Instant::now(),
            means: Means {
                usual_lanes: 6,
                most_lanes: 64,
                threads: 6.0,
                codec_speed: 4e9,
                port_rate: 100.0 * GBIT,
            },
            link,
            flow: f64::MAX,
            cores: f64::MAX,
            distance: Duration::from_micros(30),
            ratio: 1.0,
            interactive: false,
            small: 0,
            rng: fastrand::Rng::with_seed(1),
        }
    }

    fn compresses(&self) -> bool {
        self.path.compress_from(self.now, &self.means).is_some()
    }

    fn lanes(&self) -> usize {
        self.path.lanes(&self.means).0
    }

    /// Sends flat out for so many seconds, and returns the payload's rate.
    fn run(&mut self, seconds: f64) -> f64 {
        let mut total = 0.0;
        for _ in 0..(seconds / TICK.as_secs_f64()) as usize {
            let lanes = self.lanes();
            let network = self.link.min(self.flow * lanes as f64);
            let network = network.min(self.path.limit().unwrap_or(f64::MAX));
            let (ratio, cores) = match self.compresses() {
                true => (self.ratio, self.cores / self.ratio),
                false => (1.0, f64::MAX),
            };
            let noise = 0.97 + 0.06 * self.rng.f64();
            let wire = network.min(cores) * noise * TICK.as_secs_f64();
            self.small += u64::from(self.interactive);
            let sample = Sample {
                flow: Flow {
                    acknowledged: wire as u64,
                    packets: 1 + wire as u64 / 1500,
                    resent: 0,
                    backlog: if network < cores { 1 << 20 } else { 0 },
                    distance: Some(self.distance),
                },
                busy: true,
                queued: true,
                draining: false,
                payload: (wire * ratio) as u64,
                wire: wire as u64,
                lanes,
                interactive: self.small,
            };
            self.now += TICK;
            self.path.sample(self.now, &sample, &self.means);
            total += wire * ratio;
        }
        total / seconds
    }
}

#[test]
fn flows_are_added_under_a_cap_and_shed_when_it_goes() {
    let mut model = Model::new(GBIT);
    model.flow = GBIT / 20.0;
    model.run(0.6);
    assert!(model.run(10.0) > 0.9 * GBIT);
    model.flow = f64::MAX;
    model.run(40.0);
    assert!(model.lanes() <= 4, "{}", model.lanes());
    model.flow = GBIT / 20.0;
    model.run(1.5);
    assert!(model.run(1.0) > 0.8 * GBIT);
}

#[test]
fn flows_stay_within_what_is_allowed() {
    let mut model = Model::new(GBIT);
    (model.flow, model.means.most_lanes) = (GBIT / 100.0, 9);
    model.run(5.0);
    assert_eq!(model.path.lanes(&model.means).1, 9);
}

#[test]
fn a_far_path_starts_with_enough_flows_and_a_queue_does_not_make_one() {
    let mut model = Model::new(10.0 * GBIT);
    model.path.locate(Some(Duration::from_millis(20)));
    assert_eq!(model.lanes(), 16);
    assert!(model.path.ahead(false).contains(&(16 << 20)));
    model.run(0.004);
    model.distance = Duration::from_millis(20);
    model.run(1.0);
    assert!(model.path.distance() < NEAR);
}

#[test]
fn compression_follows_the_link() {
    let mut model = Model::new(10.0 * GBIT);
    model.ratio = 1.4;
    model.run(0.1);
    assert!(model.run(5.0) > 1.38 * model.link);
    model.link = 100.0 * GBIT;
    model.run(0.1);
    assert!(!model.compresses() && model.path.ahead(true).is_empty());
    model.link = GBIT;
    model.run(0.2);
    assert!(model.run(5.0) > 1.35 * model.link);
}

#[test]
fn compression_gives_way_when_the_cores_cannot_keep_up() {
    let mut model = Model::new(10.0 * GBIT);
    (model.ratio, model.cores) = (1.4, 5.0 * GBIT);
    model.run(5.0);
    assert!(model.run(60.0) > 0.99 * model.link);
    model.cores = f64::MAX;
    model.run(31.0);
    assert!(model.run(1.0) > 1.38 * model.link);
}

#[test]
fn a_faster_link_is_found_though_compressing_cores_cannot_fill_it() {
    for ratio in [1.4, 3.0] {
        let mut model = Model::new(25.0 * GBIT);
        (model.ratio, model.cores) = (ratio, 40.0 * GBIT);
        model.run(5.0);
        assert!(model.run(60.0) > 1.38 * model.link);
        model.link = 100.0 * GBIT;
        model.run(16.5);
        assert!(model.run(1.0) > 0.98 * model.link);
    }
}

#[test]
fn a_stalled_receiver_is_not_a_full_link() {
    let mut model = Model::new(7e6);
    model.run(0.1);
    assert!(!model.compresses());
}

#[test]
fn large_messages_leave_room_only_while_small_ones_use_it() {
    let mut model = Model::new(GBIT);
    model.run(1.0);
    assert_eq!(model.path.limit(), None);
    model.interactive = true;
    model.run(0.5);
    assert!((0.93..0.97).contains(&(model.run(60.0) / GBIT)));
    // The limit is not worn down by its own effect, and follows the link.
    model.link = 2.0 * GBIT;
    model.run(10.0);
    assert!(model.run(10.0) > 0.92 * model.link);
    model.interactive = false;
    model.run(0.3);
    assert_eq!(model.path.limit(), None);
}
