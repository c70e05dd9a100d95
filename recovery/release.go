package recovery

import (
	"go.uber.org/zap"

	"github.com/hdtx/hdtx/offload"
)

// chooseRelease picks the mode for the node at addr, and logs why.
func (a Access) chooseRelease(addr string, offer offload.Offer) (offload.Mode, error) {
	mode, reason, err := offer.Choose(a.Release)
	if err == nil && a.Logger != nil {
		a.Logger.Info("release mode chosen", zap.String("node", addr), zap.String("release", string(mode)), zap.String("reason", reason))
	}
	return mode, err
}
