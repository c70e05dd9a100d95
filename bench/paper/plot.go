package paper

import (
	"fmt"
	"math"
	"strings"

	"github.com/dustin/go-humanize"
)

// The edges of a plot's area, within the view box that report.html gives it.
const (
	plotLeft, plotRight = 44.0, 316.0
	plotTop, plotBottom = 16.0, 166.0
	// logSpread is the ratio of the largest value to the least at which a sweep gets a logarithmic scale.
	logSpread = 40
)

// plot is a metric of an experiment, in the coordinates of its SVG: lines for a sweep, or else bars.
type plot struct {
	Title, Unit, Axis string
	XTicks, YTicks    []mark
	Series            []series
}

type series struct {
	Color int
	// Path joins the marks, with a gap at each run that is missing.
	Path  string
	Marks []mark
}

type mark struct {
	X, Y        float64
	Label, Hint string
}

func (m mark) Height() float64 { return plotBottom - m.Y }

// scale maps values to heights.
type scale struct {
	ticks []float64
	log   bool
}

func newScale(least, most float64, mayBeLog bool) (s scale) {
	if s.log = mayBeLog && least > 0 && most/least >= logSpread; s.log {
		for power := math.Floor(math.Log10(least)); power <= math.Ceil(math.Log10(most)); power++ {
			s.ticks = append(s.ticks, math.Pow(10, power))
		}
		return s
	}
	if most <= 0 {
		most = 1
	}
	const maxIntervals = 5
	interval := math.Pow(10, math.Floor(math.Log10(most/maxIntervals)))
	for _, factor := range []float64{2, 2.5, 2} {
		if interval*maxIntervals < most {
			interval *= factor
		}
	}
	for i := 0.0; i <= math.Ceil(most/interval); i++ {
		s.ticks = append(s.ticks, i*interval)
	}
	return s
}

func (s scale) y(value float64) float64 {
	low, high := s.ticks[0], s.ticks[len(s.ticks)-1]
	share := value / high
	if s.log {
		share = math.Log(value/low) / math.Log(high/low)
	}
	return math.Round(plotBottom - share*(plotBottom-plotTop))
}

// slot returns the middle of the i-th of n equal columns.
func slot(i, n int) float64 {
	return math.Round(plotLeft + (plotRight-plotLeft)*(float64(i)+0.5)/float64(n))
}

func tickLabel(value float64) string {
	if value < 1000 {
		return fmt.Sprintf("%.3g", value)
	}
	return strings.ReplaceAll(humanize.SIWithDigits(value, 2, ""), " ", "")
}

// plot reports false if there is nothing to draw.
func (g grid) plot(m metric) (plot, bool) {
	least, most := math.Inf(1), math.Inf(-1)
	for _, c := range g.cells() {
		if value := m.value(c.Run); !math.IsNaN(value) {
			least, most = min(least, value), max(most, value)
		}
	}
	if least > most {
		return plot{}, false
	}
	isSweep := g.axis != ""
	p, heights := plot{Title: m.name, Unit: m.unit, Axis: g.axis}, newScale(least, most, isSweep && m.unit != "%")
	if heights.log {
		p.Unit += " (log scale)"
	}
	for _, tick := range heights.ticks {
		p.YTicks = append(p.YTicks, mark{Y: heights.y(tick), Label: tickLabel(tick)})
	}
	for i, at := range g.steps {
		p.XTicks = append(p.XTicks, mark{X: slot(i, len(g.steps)), Label: at.label})
	}
	for column, of := range g.systems {
		line, pen := series{Color: of.color}, "M"
		for i, at := range g.steps {
			value := m.value(g.run(at, of))
			if math.IsNaN(value) {
				pen = "M"
				continue
			}
			point := mark{p.XTicks[i].X, heights.y(value), number(value), of.name + ": " + number(value) + " " + m.unit}
			if !isSweep {
				point.X = slot(column, len(g.systems))
			}
			line.Marks = append(line.Marks, point)
			line.Path += fmt.Sprint(pen, point.X, point.Y)
			pen = "L"
		}
		p.Series = append(p.Series, line)
	}
	return p, true
}
