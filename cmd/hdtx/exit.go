package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/hdtx/hdtx/compute"
	"github.com/hdtx/hdtx/internal/cluster"
)

const (
	exitOK          = 0
	exitFailure     = 1
	exitUsage       = 2 // a bad command line or setting
	exitCheckFailed = 3 // the data is inconsistent or corrupt
	exitUnavailable = 4 // the cluster cannot serve now
	exitInterrupted = 130
)

type codedError struct {
	error
	code int
}

func (e codedError) Unwrap() error { return e.error }

func withExitCode(code int, err error) error { return codedError{err, code} }

// usageErrorf reports a mistake in the command line or the settings.
func usageErrorf(format string, args ...any) error {
	return withExitCode(exitUsage, fmt.Errorf(format, args...))
}

func exitCode(ctx context.Context, err error) int {
	var coded codedError
	switch {
	case errors.As(err, &coded):
		return coded.code
	case ctx.Err() != nil:
		return exitInterrupted
	case errors.Is(err, compute.ErrCorrupt):
		return exitCheckFailed
	case errors.Is(err, compute.ErrUnavailable), errors.Is(err, cluster.ErrNoAnswer):
		return exitUnavailable
	}
	return exitFailure
}
