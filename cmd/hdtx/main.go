// Command hdtx runs the nodes, the tools and the benchmarks of an hdtx store.
package main

import (
	"context"
	"io"
	"os"
	"os/signal"
	"syscall"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	// The first signal asks for a clean stop. A second one ends the process at once.
	context.AfterFunc(ctx, stop)
	os.Exit(run(ctx, os.Args[1:], os.Stdout, os.Stderr))
}

// run executes one command line and returns its exit code.
func run(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	a := newApp()
	a.root.SetArgs(args)
	a.root.SetOut(stdout)
	a.root.SetErr(stderr)
	cmd, err := a.root.ExecuteContextC(ctx)
	if err == nil {
		return exitOK
	}
	if !a.started {
		err = withExitCode(exitUsage, err)
	}
	code := exitCode(ctx, err)
	switch code {
	case exitInterrupted:
		cmd.PrintErrln("hdtx: interrupted")
	case exitUsage:
		cmd.PrintErrf("hdtx: %v\nRun '%s --help' for usage.\n", err, cmd.CommandPath())
	default:
		cmd.PrintErrln("hdtx:", err)
	}
	return code
}
