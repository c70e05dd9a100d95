package paper

import (
	_ "embed"
	"html/template"
	"io"
	"slices"
	"strings"
)

//go:embed report.html
var pageSource string

var pageTemplate = template.Must(template.New("").Funcs(template.FuncMap{
	"class": func(verdict string) string { return strings.ReplaceAll(verdict, " ", "-") },
}).Parse(pageSource))

type page struct {
	Setup
	Runs, Pending int
	Failed        []*Run
	Verdicts      []tally
	// CPUBound and Unsteady count the comparisons that are.
	CPUBound, Unsteady int
	Enough, Noise      float64
	Sections           []section
}

type tally struct {
	Verdict string
	Count   int
}

type section struct {
	Name, Title, Note, Axis string
	Comparisons             []Comparison
	Verdicts                []tally
	Answers                 []string
	Legend                  []legendEntry
	Plots                   []plot
	Columns                 []string
	Rows                    []tableRow
}

type legendEntry struct {
	Name  string
	Color int
}

type tableRow struct {
	cell
	Values []string
}

func countVerdicts(comparisons []Comparison) (tallies []tally) {
	counts := map[string]int{}
	for _, c := range comparisons {
		counts[c.Verdict]++
	}
	for _, verdict := range []string{Reproduced, Smaller, NotReproduced, NotMeasured} {
		if counts[verdict] > 0 {
			tallies = append(tallies, tally{verdict, counts[verdict]})
		}
	}
	return tallies
}

func (s *study) writeHTML(to io.Writer) error {
	comparisons := s.comparisons()
	p := page{Setup: s.Setup, Runs: len(s.runs), Pending: s.pending(), Verdicts: countVerdicts(comparisons), Enough: 100 * enough, Noise: 100 * noise}
	p.Failed = slices.DeleteFunc(slices.Clone(s.runs), func(r *Run) bool { return r.Report != nil })
	for _, c := range comparisons {
		if c.Unsteady {
			p.Unsteady++
		} else if c.CPUBound != nil && *c.CPUBound {
			p.CPUBound++
		}
	}
	for _, g := range s.grids {
		p.Sections = append(p.Sections, g.section())
	}
	return pageTemplate.Execute(to, p)
}

func (g grid) section() section {
	s := section{Name: g.name, Title: g.title, Note: g.note, Axis: g.axis, Comparisons: g.comparisons(), Answers: g.answers()}
	s.Verdicts = countVerdicts(s.Comparisons)
	// Neighbouring comparisons often rest on the same runs.
	var said []string
	for i, c := range s.Comparisons {
		s.Comparisons[i].Why = slices.DeleteFunc(c.Why, func(reason string) bool { return slices.Contains(said, reason) })
		said = append(said, s.Comparisons[i].Why...)
	}
	for _, of := range g.systems {
		s.Legend = append(s.Legend, legendEntry{of.name, of.color})
	}
	for _, m := range g.plots {
		if p, ok := g.plot(m); ok {
			s.Plots = append(s.Plots, p)
		}
	}
	for _, c := range g.cells() {
		s.Rows = append(s.Rows, tableRow{cell: c})
	}
	for _, m := range allMetrics {
		if slices.Contains([]string{rounds.column, retries.column, requests.column}, m.column) ||
			slices.ContainsFunc(g.plots, func(plotted metric) bool { return plotted.column == m.column }) {
			s.Columns = append(s.Columns, m.name+", "+m.unit)
			for i, row := range s.Rows {
				s.Rows[i].Values = append(row.Values, number(m.value(row.Run)))
			}
		}
	}
	return s
}
