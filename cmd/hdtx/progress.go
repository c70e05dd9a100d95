package main

import (
	"io"
	"os"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"
)

const progressSteps = 100

// progress draws a bar on a terminal, and nothing anywhere else. A failure to draw is ignored.
type progress struct {
	bar   *progressbar.ProgressBar
	stage string
}

func isTerminal(w io.Writer) bool {
	file, ok := w.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}

func newProgress(to io.Writer) *progress {
	if !isTerminal(to) {
		return &progress{}
	}
	return &progress{bar: progressbar.NewOptions(progressSteps,
		progressbar.OptionSetWriter(to), progressbar.OptionSetWidth(30),
		progressbar.OptionSetPredictTime(false), progressbar.OptionSetElapsedTime(false))}
}

// show draws a stage, and the fraction of it that is done.
func (p *progress) show(stage string, done float64) {
	if p.bar == nil {
		return
	}
	if stage != p.stage {
		p.stage = stage
		p.clear()
		p.bar.Reset()
		p.bar.Describe(stage)
	}
	// A full bar would take itself for finished, and the fraction may be an estimate.
	_ = p.bar.Set(min(int(done*progressSteps), progressSteps-1))
}

func (p *progress) clear() {
	if p.bar != nil {
		_ = p.bar.Clear()
	}
}
