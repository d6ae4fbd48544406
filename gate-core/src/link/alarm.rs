//! The link's timer. A heartbeat is most of what an idle gate costs, and tokio's timer would wake the
//! thread once more for each, as it moves between the levels of its wheel.

pub(super) use self::platform::Alarm;

#[cfg(target_os = "linux")]
mod platform {
    use std::io;
    use std::os::fd::OwnedFd;
    use std::time::Duration;

    use gate_protocol::Instant;
    use rustix::time::{
        Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
        timerfd_settime,
    };
    use tokio::io::Interest;
    use tokio::io::unix::AsyncFd;

    pub(in crate::link) struct Alarm {
        timer: AsyncFd<OwnedFd>,
        set_for: Option<Instant>,
    }

    impl Alarm {
        /// Call inside the link's runtime.
        #[allow(unsafe_code)]
        pub(in crate::link) fn new() -> io::Result<Self> {
            let flags = TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC;
            let timer = timerfd_create(TimerfdClockId::Boottime, flags)?;
            // SAFETY: an `OwnedFd` gives the same open descriptor for as long as it lives.
            let timer = unsafe { AsyncFd::register_with_interest(timer, Interest::READABLE) }?;
            Ok(Self { timer, set_for: None })
        }

        /// Returns at that time, or earlier. Dropping the call leaves the timer set for the next.
        pub(in crate::link) async fn ring_by(&mut self, time: Instant) -> io::Result<()> {
            if self.set_for.is_none_or(|set_for| time < set_for) {
                // Zero would turn the timer off.
                let since_boot = time.since(Instant::default()).max(Duration::from_nanos(1));
                let it_value = Timespec::try_from(since_boot).map_err(io::Error::other)?;
                let once = Itimerspec { it_interval: Timespec::default(), it_value };
                timerfd_settime(&self.timer, TimerfdTimerFlags::ABSTIME, &once)?;
                self.set_for = Some(time);
            }
            self.timer.readable().await?.clear_ready();
            self.set_for = None;
            Ok(())
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod platform {
    use std::io;

    use gate_protocol::Instant;

    pub(in crate::link) struct Alarm;

    impl Alarm {
        pub(in crate::link) fn new() -> io::Result<Self> {
            Ok(Self)
        }

        pub(in crate::link) async fn ring_by(&mut self, time: Instant) -> io::Result<()> {
            tokio::time::sleep(time.since(Instant::now())).await;
            Ok(())
        }
    }
}
