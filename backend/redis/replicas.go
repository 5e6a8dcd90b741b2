package redis

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/dedup/dedup/backend/storekit"
)

const (
	// maxReplicaWait is short so that a connection is not tied up for long. The Guard tries again.
	maxReplicaWait = time.Second
	// replicaMemory is how long a primary is held to a replica that has gone. One that is merely
	// cut off is promoted in about that time, and would lack whatever was won without it.
	replicaMemory = 30 * time.Second
	// A replica reports to its primary once a second. After maxLag it counts as away.
	maxLag = 3 * time.Second
)

var (
	// errMarkerRefused is the fault of one key, which is forbidden or in a slot that is being moved.
	errMarkerRefused = errors.New("min_replicas cannot be applied to this key")
	errCannotWait    = errors.New("the server has a replica and refuses WAIT; allow it, or accept a loss in a failover with min_replicas=0")
	errReplicaAway   = errors.New("the primary's replica does not confirm writes, so new calls wait until it does, or has been silent for 30 s (see min_replicas)")
)

// replicas is what a view knows of a primary's replicas.
type replicas struct {
	heardAt time.Time // from any of them
	// A new replica is online before it has confirmed anything, also while it loads its first
	// copy, which can take minutes. So it is waited for only for maxLag, unless it confirms.
	newSince time.Time
	isLive   bool // one has reported within maxLag, or is that new
	most     int  // that were connected at once; one that is cut off can still be promoted
	expected bool // wins need one by default
}

// after returns what is known once server has been asked. server is nil if it withholds INFO.
func (r replicas) after(server info, asked time.Time) replicas {
	r.most = max(r.most, int(server.number("connected_slaves")))
	hasNew := false
	for _, replica := range server.onlineReplicas() {
		heardAt := asked.Add(-time.Duration(replica.number("lag")) * time.Second)
		if replica["offset"] == "0" && server.number("master_repl_offset") > 0 {
			hasNew = true
		} else if heardAt.After(r.heardAt) {
			r.heardAt = heardAt
		}
	}
	if !hasNew {
		r.newSince = time.Time{}
	} else if r.newSince.IsZero() {
		r.newSince = asked
	}
	r.isLive = asked.Sub(r.heardAt) < maxLag || asked.Sub(r.newSince) < maxLag
	// The view lasts until the next, and INFO rounds the lag down.
	r.expected = r.isLive || asked.Sub(r.heardAt) < replicaMemory-lookEvery-time.Second
	return r
}

// onlineReplicas reads lines such as slave0:ip=10.0.0.2,port=6379,state=online,offset=1234,lag=0.
func (i info) onlineReplicas() (online []info) {
	for number := range i.number("connected_slaves") {
		replica := info{}
		for field := range strings.SplitSeq(i["slave"+strconv.FormatInt(number, 10)], ",") {
			name, value, _ := strings.Cut(field, "=")
			replica[name] = value
		}
		if replica["state"] == "online" {
			online = append(online, replica)
		}
	}
	return online
}

// replicasFor returns how many replicas a win needs now.
func (s *Store) replicasFor(v *view) int {
	if s.opts.MinReplicas == 0 && v.replicas.expected {
		return 1
	}
	return max(s.opts.MinReplicas, 0)
}

// isWithoutReplica reports whether new calls must wait for a replica to come back.
func (s *Store) isWithoutReplica(v *view) bool {
	return s.opts.MinReplicas == 0 && v.replicas.expected && v.life.replicaIsAway.Load()
}

// hasConfirmedAll reports whether every replica had every answer, as far as this process saw.
func (s *Store) hasConfirmedAll(v *view) bool {
	return s.replicasFor(v) >= max(v.replicas.most, 1) && !s.isWithoutReplica(v)
}

// needsReplica reports whether op fails when no replica confirms it. A Delete never does: a record that
// comes back lets no duplicate through. By default running work does not either, since this process can restore it.
func (s *Store) needsReplica(op *storekit.Op, failure error) bool {
	if op.Kind == storekit.Delete {
		return false
	}
	isOnlyUnconfirmed := errors.Is(failure, errReplicaAway) || errors.Is(failure, errMarkerRefused) || errors.Is(failure, errCannotWait)
	return s.opts.MinReplicas > 0 || !continues(op) || !isOnlyUnconfirmed
}

func areDeletes(ops []*storekit.Op) bool {
	return !slices.ContainsFunc(ops, func(op *storekit.Op) bool { return op.Kind != storekit.Delete })
}

// probeReplica finds out whether a replica that was away confirms again. New calls cannot: they are not sent.
func (p *primary) probeReplica(ctx context.Context, v *view, key string) {
	if !p.store.isWithoutReplica(v) || !v.replicas.isLive {
		return
	}
	err := p.replicated(ctx, route{life: v.life, replicas: 1}, key, nil)
	if !errors.Is(err, errReplicaAway) {
		v.life.replicaIsAway.Store(false) // the calls will show any other failure, with its own cause
	}
}

// replicated runs commands, and fails unless enough replicas have what their answers rest on.
//
// WAIT covers only the writes of its own connection. A command that is sent again
// finds its record in place and writes nothing, so a marker is written in between:
// a replica that has the marker has everything before it.
func (p *primary) replicated(ctx context.Context, r route, key string, commands []goredis.Cmder) error {
	wait := maxReplicaWait
	if deadline, ok := ctx.Deadline(); ok {
		wait = max(min(wait, time.Until(deadline)/2), 1) // in time to name the cause; 0 is for ever
	}

	// Redis 6 refuses a marker with a header, and the batch is then sent again. That is safe
	// only if it has refused the commands too, and indexed ones run on any version.
	mark := plainMarkScript
	if len(commands) > 0 && !r.indexed {
		mark = r.dialect.mark
	}
	pipe := p.client.Pipeline()
	_ = pipe.BatchProcess(ctx, commands...) // only queues them
	marker := pipe.Do(ctx, "eval", mark, 1, beside(key)+"w")
	acks := pipe.Do(ctx, "wait", r.replicas, millis(wait))
	_, _ = pipe.Exec(ctx) // each command has its own error
	if err := marker.Err(); goredis.IsPermissionError(err) || isAsk(err) {
		return fmt.Errorf("%w: %w", errMarkerRefused, err)
	} else if err != nil {
		return err
	}
	count, err := acks.Int()
	isDefault := p.store.opts.MinReplicas == 0
	switch {
	case isDefault && isWithheld(err):
		return fmt.Errorf("%w: %w", errCannotWait, explain(err, true))
	case err != nil || count >= r.replicas:
		return err
	case isDefault:
		// A successor that has no replica yet says nothing about the server before it.
		if v, err := p.currentView(ctx); err != nil || v.life == r.life {
			r.life.replicaIsAway.Store(true)
		}
		return errReplicaAway
	default:
		return fmt.Errorf("%d replicas confirmed in time, and min_replicas is %d", count, r.replicas)
	}
}
