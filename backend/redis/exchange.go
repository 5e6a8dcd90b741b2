package redis

import (
	"context"
	"errors"
	"fmt"
	"slices"

	goredis "github.com/redis/go-redis/v9"

	"github.com/dedup/dedup/backend/storekit"
)

var errNotRun = errors.New("the client did not run the command")

// A route says how a batch is put to its server.
type route struct {
	life     *life
	dialect  *dialect
	replicas int  // that are to confirm it
	indexed  bool // its records may have their expiry in an index
	protects bool // its writes put theirs there
}

func routeFor(v *view, namespaces []*namespace) route {
	r := route{life: v.life, protects: v.eviction == evictsVolatile}
	for _, n := range namespaces {
		if r.protects {
			n.useIndex()
		}
		r.indexed = r.indexed || r.protects || n.indexed.Load()
	}
	return r
}

// exchange answers a batch in one round trip, or in two when it finds out that the server is old or sharded.
func (p *primary) exchange(ctx context.Context, r route, ops []*storekit.Op) {
	s := p.store
	for unanswered := ops; len(unanswered) > 0; {
		r.dialect = p.dialect()
		wasSharded := s.sharded.Load()
		// Operations can share a script only where all keys are on one server.
		p.sendBatch(ctx, r, unanswered, s.cluster == nil && !wasSharded && (r.indexed || r.dialect.swapMany != ""))
		if r.indexed && !wasSharded && slices.ContainsFunc(unanswered, func(op *storekit.Op) bool { return isCrossSlot(op.Err) }) {
			s.sharded.Store(true)
			continue
		}
		unanswered = p.learn(r.dialect, unanswered)
	}
	for _, op := range ops {
		// The key's slot is being moved, and only the cluster's client knows how to follow it.
		if s.cluster != nil && isAsk(op.Err) && (r.replicas == 0 || !s.needsReplica(op, errMarkerRefused)) {
			command := s.command(ctx, r, op)
			_ = s.cluster.Process(ctx, command)
			answer(op, replyOf(command))
		}
		if op.Err != nil {
			op.Err = explain(op.Err, p.answered.Load())
		}
	}
}

func (s *Store) command(ctx context.Context, r route, op *storekit.Op) *goredis.Cmd {
	if r.indexed {
		return s.indexedCommand(ctx, r, op)
	}
	return r.dialect.command(ctx, op)
}

func (p *primary) sendBatch(ctx context.Context, r route, ops []*storekit.Op, shareScript bool) {
	s := p.store
	singles, shared := ops, []*storekit.Op(nil)
	if shareScript && len(ops) > 1 {
		singles, shared = r.splitShared(ops)
	}
	commands := make([]goredis.Cmder, 0, len(singles)+1)
	for _, op := range singles {
		commands = append(commands, s.command(ctx, r, op))
	}
	if len(shared) > 0 && r.indexed {
		commands = append(commands, s.indexedCommand(ctx, r, shared...))
	} else if len(shared) > 0 {
		commands = append(commands, r.dialect.swapAll(ctx, shared))
	}
	unconfirmed := p.roundTrip(ctx, r, ops, commands)
	if half := len(ops) / 2; half > 0 && errors.Is(unconfirmed, errMarkerRefused) {
		p.sendBatch(ctx, r, ops[:half], shareScript)
		p.sendBatch(ctx, r, ops[half:], shareScript)
		return
	}
	for i, op := range singles {
		answer(op, replyOf(commands[i]))
	}
	if len(shared) > 0 {
		p.answerShared(ctx, r, shared, replyOf(commands[len(singles)]))
	}
	if unconfirmed == nil {
		return
	}
	for _, op := range ops {
		if s.needsReplica(op, unconfirmed) || errors.Is(op.Err, errNotRun) {
			answer(op, unconfirmed)
		}
	}
}

// splitShared picks the operations that go into one script, of which there are none or at least two.
func (r route) splitShared(ops []*storekit.Op) (singles, shared []*storekit.Op) {
	canShare := func(op *storekit.Op) bool { return op.Kind == storekit.Swap || r.indexed && op.Kind != storekit.Fence }
	if !slices.ContainsFunc(ops, canShare) {
		return ops, nil
	}
	singles, shared = make([]*storekit.Op, 0, len(ops)), make([]*storekit.Op, 0, len(ops))
	for _, op := range ops {
		if canShare(op) {
			shared = append(shared, op)
		} else {
			singles = append(singles, op)
		}
	}
	if len(shared) == 1 {
		return ops, nil
	}
	return singles, shared
}

func (p *primary) answerShared(ctx context.Context, r route, ops []*storekit.Op, reply any) {
	if replies, ok := reply.([]any); ok && len(replies) == len(ops) {
		for i, op := range ops {
			answer(op, replies[i])
		}
		return
	}
	// The server refuses the whole script if it forbids one key, or keeps them on several shards.
	if err, _ := reply.(error); goredis.IsPermissionError(err) || isCrossSlot(err) {
		p.sendBatch(ctx, r, ops, false)
		return
	}
	for _, op := range ops {
		answer(op, reply)
	}
}

// roundTrip runs the commands of ops. Each gets its own reply or error.
// An error from roundTrip itself means that the replicas may lack them.
func (p *primary) roundTrip(ctx context.Context, r route, ops []*storekit.Op, commands []goredis.Cmder) error {
	switch {
	case r.replicas > 0 && !areDeletes(ops):
		return p.replicated(ctx, r, ops[0].Key, commands)
	case len(commands) == 1:
		_ = p.client.Process(ctx, commands[0])
	default:
		pipe := p.client.Pipeline()
		_ = pipe.BatchProcess(ctx, commands...)
		_, _ = pipe.Exec(ctx)
	}
	return nil
}

// replyOf returns a command's value or error, or nil for the nil reply.
func replyOf(command goredis.Cmder) any {
	value, err := command.(*goredis.Cmd).Result()
	switch {
	case err == nil && value == nil:
		return errNotRun // a hook can swallow a command, and that is no win
	case err == nil || err == goredis.Nil: //nolint:errorlint // a failed Sentinel lookup wraps Nil, and is no win
		return value
	}
	return err
}

func answer(op *storekit.Op, reply any) {
	op.Current, op.Err = nil, nil
	switch reply := reply.(type) {
	case nil:
		if op.Kind == storekit.Create {
			op.Current = op.Value
		}
	case int64:
		if op.Kind == storekit.Fence {
			op.Fence = uint64(reply)
		} else {
			op.Current = op.Value
		}
	case string:
		op.Current = []byte(reply)
	case error:
		op.Err = reply
	default:
		op.Err = fmt.Errorf("unexpected reply of type %T", reply)
	}
}
