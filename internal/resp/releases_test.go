package resp

import (
	"fmt"
	"os/exec"
	"regexp"
	"strings"
	"sync"
)

// The port answers as Redis 7.0 does. This file has what later releases changed, among the cases that are compared.

// referenceVersion is 702 for Redis 7.2, and 0 for a server that is not Redis.
var referenceVersion = sync.OnceValue(func() int {
	var major, minor int
	_, _ = fmt.Sscanf(string(must(exec.Command("redis-server", "--version").Output())), "Redis server v=%d.%d", &major, &minor)
	return 100*major + minor
})

// changedRequests are sent to neither server. A pattern is matched against the arguments, joined by tabs.
var changedRequests = []struct {
	since   int
	pattern *regexp.Regexp
}{
	{702, regexp.MustCompile(`(?i)^client\tsetname\t\x00`)}, // The check of a name stops at a NUL.
}

func actsDifferently(request []string) bool {
	for _, change := range changedRequests {
		if referenceVersion() >= change.since && change.pattern.MatchString(strings.Join(request, "\t")) {
			return true
		}
	}
	return false
}

// mustLeadPipeline is true of a request that Redis may leave unanswered if earlier replies are still unsent.
func mustLeadPipeline(request []string) bool {
	return referenceVersion() >= 702 && (request[0] == "auth" || request[0] == "hello" && len(request) > 2)
}

// asRedis70 undoes changes to the wording of an error.
func asRedis70(r reply) reply {
	if r.kind != '-' || referenceVersion() == 700 {
		return r
	}
	r.text = strings.Replace(r.text, "HELLO <proto> AUTH", "HELLO AUTH", 1)
	if strings.HasPrefix(r.text, "ERR unknown command") && !strings.Contains(r.text, "with args") {
		r.text += ", with args beginning with: "
	}
	return r
}
