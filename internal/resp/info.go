package resp

import (
	"bytes"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/hdtx/hdtx/internal/resp/keyspace"
)

func (s *session) time([][]byte) error {
	now := time.Now()
	s.out.Array(2)
	s.strings(strconv.FormatInt(now.Unix(), 10), strconv.Itoa(now.Nanosecond()/1000))
	return nil
}

type setting struct {
	name  string
	value any
}

func (s *session) info(args [][]byte) error {
	server, stats := s.server, s.server.db.Stats()
	sections := []struct {
		title  string
		fields []setting
	}{
		{"Server", []setting{
			{"redis_version", redisVersion},
			{"redis_mode", "standalone"},
			{"hdtx_version", server.config.Version},
			{"process_id", os.Getpid()},
			{"tcp_port", server.Addr().Port},
			{"uptime_in_seconds", int64(time.Since(server.started).Seconds())},
		}},
		{"Clients", []setting{{"connected_clients", server.Clients()}, {"maxclients", server.config.MaxClients}}},
		{"Memory", []setting{{"maxmemory_policy", "noeviction"}}},
		{"Persistence", []setting{{"loading", 0}}},
		{"Stats", []setting{
			{"total_connections_received", server.accepted.Load()},
			{"rejected_connections", server.rejected.Load()},
			{"hdtx_commits", stats.Commits},
			{"hdtx_rollbacks", stats.Rollbacks},
			{"hdtx_retries", stats.Retries},
			{"hdtx_rounds", stats.Rounds},
		}},
		{"Replication", []setting{{"role", "master"}, {"connected_slaves", 0}}},
		{"Cluster", []setting{{"cluster_enabled", 0}}},
	}
	asked := func(name string) bool {
		return slices.ContainsFunc(args[1:], func(arg []byte) bool { return equalFold(arg, name) })
	}
	all := len(args) == 1 || asked("all") || asked("default") || asked("everything")
	var texts []string
	for _, section := range sections {
		if all || asked(strings.ToLower(section.title)) {
			text := "# " + section.title + "\r\n"
			for _, field := range section.fields {
				text += fmt.Sprintf("%s:%v\r\n", field.name, field.value)
			}
			texts = append(texts, text)
		}
	}
	s.out.Text(strings.Join(texts, "\r\n"))
	return nil
}

func (s *session) configGet(args [][]byte) error {
	settings := []setting{
		{"appendonly", "no"},
		{"databases", 1},
		{"maxclients", s.server.config.MaxClients},
		{"maxmemory", 0},
		{"maxmemory-policy", "noeviction"},
		{"proto-max-bulk-len", keyspace.MaxStringSize},
		{"save", ""},
		{"timeout", 0},
	}
	settings = slices.DeleteFunc(settings, func(setting setting) bool {
		return !slices.ContainsFunc(args[2:], func(pattern []byte) bool {
			return checkPattern(pattern) == nil && matchGlob(bytes.ToLower(pattern), []byte(setting.name))
		})
	})
	s.out.Map(len(settings))
	for _, setting := range settings {
		s.strings(setting.name, fmt.Sprint(setting.value))
	}
	return nil
}
