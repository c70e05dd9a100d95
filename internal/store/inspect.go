package store

import (
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/placement"
)

// DescriptorBytes returns how many bytes at the start of each partition describe its pages.
func DescriptorBytes(config *placement.Config) int { return pagesPerPartition(config) * descriptorSize }

// TouchedBytes is a partition's share of [Task.Usage], from those bytes. It is for an observer that has no worker.
func TouchedBytes(config *placement.Config, partition int, descriptors []byte) (touched uint64) {
	start := partitionStart(config, partition)
	for page := firstDataPage(config, partition); page < partitionStart(config, partition+1); page += layout.PageSize {
		if parseDescriptor(config, page, descriptors[descriptorOf(config, page)-start:]).class != 0 {
			touched += layout.PageSize
		}
	}
	return touched
}
