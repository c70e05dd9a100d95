//go:build !race

package clustersim

const healthySeeds, failureSeeds, replaySeeds = 1000, 300, 12
