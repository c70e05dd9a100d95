package main

import (
	"errors"
	"strconv"
	"strings"
)

const maxCPUs = 1024

// cpuList is a flag that names CPUs as taskset does: 0,2-3.
type cpuList []int

func (c *cpuList) Type() string { return "cpus" }

func (c *cpuList) String() string {
	var names []string
	for _, cpu := range *c {
		names = append(names, strconv.Itoa(cpu))
	}
	return strings.Join(names, ",")
}

func (c *cpuList) Set(text string) error {
	*c = nil
	for part := range strings.SplitSeq(text, ",") {
		from, to, isRange := strings.Cut(part, "-")
		if !isRange {
			to = from
		}
		first, firstErr := strconv.Atoi(from)
		last, lastErr := strconv.Atoi(to)
		if firstErr != nil || lastErr != nil || first > last || last >= maxCPUs {
			return errors.New("want CPU numbers such as 0 or 2-3,6")
		}
		for cpu := first; cpu <= last; cpu++ {
			*c = append(*c, cpu)
		}
	}
	return nil
}
