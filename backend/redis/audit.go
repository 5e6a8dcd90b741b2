package redis

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/dedup/dedup/backend"
)

// Audit implements [backend.Auditor]. It reports how the primaries can still lose records:
// by eviction, in a restart, and in a failover.
func (s *Store) Audit(ctx context.Context) (findings []backend.Finding, err error) {
	primaries, err := s.infoOfPrimaries(ctx)
	if err != nil {
		return nil, fmt.Errorf("redis: INFO: %w", explain(err, true))
	}
	find := func(severe bool, format string, args ...any) {
		if f := (backend.Finding{Risk: fmt.Sprintf(format, args...), Severe: severe}); !slices.Contains(findings, f) {
			findings = append(findings, f)
		}
	}
	required := s.opts.MinReplicas
	for _, server := range primaries {
		switch policy, told := server["maxmemory_policy"]; {
		case !told:
			err = errors.New("redis: INFO does not say whether the server evicts records")
		case evictionOf(server, s.opts) == evictsAnything:
			find(true, "%v", evictionError{})
		case s.opts.AllowEviction && evictionOf(server, Options{}) != evictsNothing:
			find(false, "Redis has maxmemory-policy %q and allow_eviction is set, so it may evict live records", policy)
		}
		if server["aof_enabled"] == "0" {
			find(false, "Redis has appendonly off, so a restart loses the records that no running process remembers")
		}
		// INFO has this field only if min-replicas-to-write is set.
		if _, isSet := server["min_slaves_good_slaves"]; isSet && required <= 0 && strings.HasPrefix(server["redis_version"], "6.") {
			find(true, "Redis 6 does not apply min-replicas-to-write to scripts, and so not to dedup; use min_replicas")
		}
		confirming := max(cmp.Or(required, 1), 0)
		switch replicas, untold := strconv.Atoi(server["connected_slaves"]); {
		case untold != nil: // a server that only speaks Redis's protocol may leave any field out
		case replicas < required:
			find(true, "a primary has %d replicas and min_replicas is %d, so its calls fail", replicas, required)
		case replicas == 0:
			find(false, "a primary has no replica, so its records end with its host")
		case replicas > confirming:
			find(false, "a primary has %d replicas and %d must confirm a win (min_replicas), so a failover can promote one that lacks it", replicas, confirming)
		}
	}
	return findings, err
}
