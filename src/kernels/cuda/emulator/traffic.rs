//! What passes between the host and the emulated GPU. With no GPU to time, tests count this.
//! It sees what goes through the `Driver`, and so not candle's own operations and copies.

/// Counts since the last [`super::Emulator::take_traffic`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    /// Kernels, products and graphs that the host has queued.
    pub launches: usize,
    pub replays: usize,
    /// Replays queued while earlier results were still on the device.
    pub replays_ahead: usize,
    /// How often the host had to wait for the device.
    pub waits: usize,
    /// Waits after which the device had nothing left to do.
    pub stalls: usize,
    pub bytes_up: usize,
    pub bytes_down: usize,
}

/// Follows the queue as if the device ran only while the host waits for it.
#[derive(Default)]
pub struct Meter {
    pub traffic: Traffic,
    queued: usize,
    finished: usize,
    open_reads: usize,
}

impl Meter {
    pub fn launch(&mut self) {
        self.traffic.launches += 1;
        self.queued += 1;
    }

    pub fn replay(&mut self) {
        self.launch();
        self.traffic.replays += 1;
        self.traffic.replays_ahead += usize::from(self.open_reads > 0);
    }

    /// Returns the read's place in the queue.
    pub fn start_read(&mut self, bytes: usize) -> usize {
        self.traffic.bytes_down += bytes;
        self.open_reads += 1;
        self.queued
    }

    pub fn finish_read(&mut self, place: usize) {
        self.open_reads -= 1;
        if place > self.finished {
            self.finished = place;
            self.traffic.waits += 1;
            self.traffic.stalls += usize::from(place == self.queued);
        }
    }
}
