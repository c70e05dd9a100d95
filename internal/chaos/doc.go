// Package chaos holds tests and benchmarks that run a cluster as real processes, and make them fail.
//
// The test binary runs itself as each memory node, compute node and serve node. Clients record what they
// were told, and package history judges the records at the end. A failed run keeps its logs and histories.
package chaos
