package point

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/hdtx/hdtx/bench"
)

func script(text string) Program { return Program{"sh", "-c", text, "hdtx"} }

func TestOnlyACheckedRunWithCommitsIsAResult(t *testing.T) {
	for text, want := range map[string]string{
		`echo '{"committed": 5, "check": "failed"}'; exit 3`: bench.ErrInconsistent.Error(),
		`echo '{"committed": 0, "check": "ok"}'`:             "nothing committed",
		`echo 'no room' >&2; exit 1`:                         "exit status 1: no room",
		`echo hello`:                                         "unreadable report",
	} {
		if report, err := script(text).Measure(t.Context(), Point{}); report != nil || err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: report %v, error %v", text, report, err)
		}
	}
}

func TestSettingsDoNotReachTheChild(t *testing.T) {
	t.Setenv("HDTX_ETCD", "set")
	if output, err := script(`printf %s "${HDTX_ETCD-unset}"`).Output(t.Context()); string(output) != "unset" {
		t.Errorf("output %q, error %v", output, err)
	}
}

func TestTheChildEndsWithTheContext(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	if _, err := script("exec sleep 600").Measure(ctx, Point{}); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v", err)
	}
}
