package main

import (
	"sync"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
	"go.uber.org/zap"
)

// notifyReady tells systemd, if it started this process, that the service is ready, and feeds its
// watchdog each time that probe returns. Call stopping when the service begins to stop.
func notifyReady(log *zap.Logger, probe func()) (stopping func()) {
	notify := func(state string) {
		if _, err := daemon.SdNotify(false, state); err != nil {
			log.Warn("cannot notify systemd", zap.String("state", state), zap.Error(err))
		}
	}
	notify(daemon.SdNotifyReady)
	limit, err := daemon.SdWatchdogEnabled(false)
	if err != nil {
		log.Warn("cannot read systemd's watchdog settings", zap.Error(err))
	}
	done := make(chan struct{})
	var feeder sync.WaitGroup
	feeder.Go(func() {
		ticks := time.Tick(limit / 2) // nil without a watchdog
		for {
			select {
			case <-done:
				return
			case <-ticks:
				probe()
				notify(daemon.SdNotifyWatchdog)
			}
		}
	})
	return func() {
		close(done)
		feeder.Wait()
		notify(daemon.SdNotifyStopping)
	}
}
