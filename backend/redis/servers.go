package redis

import (
	"context"
	"errors"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	goredis "github.com/redis/go-redis/v9"
)

// An info holds the fields of one server's INFO reply.
type info map[string]string

// number returns 0 for a field that is missing.
func (i info) number(field string) int64 {
	n, _ := strconv.ParseInt(i[field], 10, 64)
	return n
}

// checkServers finds out whether the URL leads to a primary that can keep records. It leaves the version
// and the right to run scripts to the first call, which a Guard makes at Open, with a key that its user may touch.
func (s *Store) checkServers(ctx context.Context) error {
	primaries, err := s.infoOfPrimaries(ctx)
	if isWithheld(err) && !quotedSetup.MatchString(err.Error()) { // INFO is often withheld, and we can do without
		return nil
	}
	if err != nil {
		return explain(err, false)
	}
	clustered := s.cluster != nil
	var pause time.Duration
	for _, server := range primaries {
		switch {
		case server["redis_mode"] == "sentinel", server["server_mode"] == "sentinel": // the second is Valkey's
			return invalid("the server is a Sentinel; use redis+sentinel://")
		case server["cluster_enabled"] == "1" && !clustered:
			return invalid("the server is part of a cluster; use redis+cluster://")
		case server["role"] == "slave" && !clustered:
			return errReplica
		case evictionOf(server, s.opts) == evictsAnything:
			return invalid("%v", evictionError{})
		}
		pause = max(pause, s.youthPause(ctx, server))
	}
	if s.recent != nil && !sleep(ctx, pause) {
		return ctx.Err()
	}
	s.hasPausedAtOpen = !slices.ContainsFunc(primaries, func(server info) bool { return server["loading"] == "1" })
	return nil
}

// infoOfPrimaries asks each primary for its INFO. One node that is down must not keep a
// process from starting, so on a cluster one answer is enough, and the first
// attempts are brief: the client may have picked a silent node to learn the layout from.
func (s *Store) infoOfPrimaries(ctx context.Context) ([]info, error) {
	if s.cluster != nil {
		for range 8 {
			brief, cancel := context.WithTimeout(ctx, 300*time.Millisecond)
			answers, err := s.askPrimaries(brief)
			cancel()
			if !errors.Is(err, context.DeadlineExceeded) && !errors.Is(err, os.ErrDeadlineExceeded) {
				return answers, err
			}
		}
	}
	return s.askPrimaries(ctx)
}

func (s *Store) askPrimaries(ctx context.Context) ([]info, error) {
	var (
		mu      sync.Mutex
		answers []info
	)
	ask := func(ctx context.Context, client goredis.Cmdable) error {
		text, err := client.Info(ctx).Result()
		if err == nil {
			mu.Lock()
			defer mu.Unlock()
			answers = append(answers, parseInfo(text))
		}
		return err
	}
	_, err := interruptible(ctx, func() (struct{}, error) {
		if s.cluster == nil {
			return struct{}{}, ask(ctx, s.client)
		}
		return struct{}{}, s.cluster.ForEachMaster(ctx, func(ctx context.Context, node *goredis.Client) error {
			return ask(ctx, node)
		})
	})
	mu.Lock()
	defer mu.Unlock()
	if len(answers) > 0 {
		return slices.Clone(answers), nil
	}
	if err == nil {
		err = errors.New("no node of the cluster serves a slot")
	}
	return nil, err
}

func parseInfo(text string) info {
	fields := info{}
	for line := range strings.Lines(text) {
		if name, value, ok := strings.Cut(strings.TrimSpace(line), ":"); ok {
			fields[name] = value
		}
	}
	return fields
}
