package paper

import (
	"bytes"
	"encoding/csv"
	"encoding/json"
	"io"
	"math"
	"os"
	"path/filepath"
	"strconv"
)

// The files in [Config.Dir].
const (
	JSONFile = "results.json"
	CSVFile  = "results.csv"
	HTMLFile = "report.html"
)

// save replaces each file by a rename, so that even a kill leaves whole ones.
func (s *study) save(dir string) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	for name, write := range map[string]func(io.Writer) error{JSONFile: s.writeJSON, CSVFile: s.writeCSV, HTMLFile: s.writeHTML} {
		var content bytes.Buffer
		if err := write(&content); err != nil {
			return err
		}
		path := filepath.Join(dir, name)
		if err := os.WriteFile(path+".new", content.Bytes(), 0o644); err != nil {
			return err
		}
		if err := os.Rename(path+".new", path); err != nil {
			return err
		}
	}
	return nil
}

type results struct {
	Setup
	Pending     int                 `json:"runs_pending"`
	Comparisons []Comparison        `json:"comparisons"`
	Answers     map[string][]string `json:"answers"`
	Runs        []*Run              `json:"runs"`
}

func (s *study) writeJSON(to io.Writer) error {
	all := results{s.Setup, s.pending(), s.comparisons(), map[string][]string{}, s.runs}
	for _, g := range s.grids {
		if answers := g.answers(); answers != nil {
			all.Answers[g.name] = answers
		}
	}
	encoder := json.NewEncoder(to)
	encoder.SetIndent("", "  ")
	return encoder.Encode(all)
}

// cell is one finished run in an experiment.
type cell struct {
	Step, System string
	*Run
}

func (g grid) cells() (cells []cell) {
	for _, at := range g.steps {
		for _, of := range g.systems {
			if run := g.run(at, of); run != nil {
				cells = append(cells, cell{at.label, of.name, run})
			}
		}
	}
	return cells
}

func (s *study) writeCSV(to io.Writer) error {
	header := []string{"experiment", "axis", "step", "system", "fabric", "rtt_ns", "cores", "status"}
	for _, m := range allMetrics {
		header = append(header, m.column)
	}
	rows := [][]string{append(header, "command")}
	for _, g := range s.grids {
		for _, c := range g.cells() {
			status := "ok"
			if c.Report == nil {
				status = "failed: " + c.Error // The prefix also keeps a spreadsheet from taking it for a formula.
			}
			row := []string{g.name, g.axis, c.Step, c.System, s.Fabric, strconv.FormatInt(s.RTT.Nanoseconds(), 10), strconv.Itoa(s.Cores), status}
			for _, m := range allMetrics {
				text := ""
				if value := m.value(c.Run); !math.IsNaN(value) {
					text = strconv.FormatFloat(value, 'f', 3, 64)
				}
				row = append(row, text)
			}
			rows = append(rows, append(row, c.Command))
		}
	}
	return csv.NewWriter(to).WriteAll(rows)
}
