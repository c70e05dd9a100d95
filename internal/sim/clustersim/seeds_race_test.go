//go:build race

package clustersim

// A run has one thread, so the race detector only makes it slow.
const healthySeeds, failureSeeds, replaySeeds = 10, 10, 2
