package main

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/hdtx/hdtx/bench/point"
)

// packageFlags keep the slowest Go benchmarks to seconds.
var packageFlags = map[string][]string{
	"compute": {"-keys", "2000000"},
	"chaos":   {"-test.benchtime", "1x"},
}

// packageBenchmarks returns the Go benchmarks that were asked for, named PACKAGE/NAME, of the last build's test binaries.
func (s *suite) packageBenchmarks(ctx context.Context) (benchmarks []benchmark, err error) {
	binaries, err := filepath.Glob(filepath.Join(s.builds[len(s.builds)-1].dir, "*.test"))
	if err != nil {
		return nil, err
	}
	for _, binary := range binaries {
		pkg := strings.TrimSuffix(filepath.Base(binary), ".test")
		list, err := s.output(point.Program{binary}, ctx, "-test.list", "^Benchmark")
		if err != nil {
			return nil, fmt.Errorf("%s: %w", binary, err)
		}
		for _, function := range strings.Fields(string(list)) {
			name := pkg + "/" + strings.TrimPrefix(function, "Benchmark")
			if !s.only.MatchString(name) {
				continue
			}
			args := slices.Concat([]string{"-test.run", "^$", "-test.bench", "^" + function + "$", "-test.benchtime", (s.duration / 2).String()}, packageFlags[pkg])
			benchmarks = append(benchmarks, benchmark{name, func(ctx context.Context, b *build) (string, error) {
				output, err := s.output(point.Program{filepath.Join(b.dir, pkg+".test")}, ctx, args...)
				if err != nil {
					return "", fmt.Errorf("%w\n%s", err, output)
				}
				return string(output), nil
			}})
		}
	}
	return benchmarks, nil
}
