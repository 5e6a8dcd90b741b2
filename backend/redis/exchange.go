package redis

import (
	"context"
	"errors"
	"slices"

	goredis "github.com/redis/go-redis/v9"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/storekit"
	"github.com/dedup/dedup/internal/record"
)

var errNotRun = errors.New("the client did not run the command")

// A route says how a batch is sent to its server.
type route struct {
	incarnation  *incarnation
	dialect      *dialect
	replicas     int  // how many must confirm the batch
	readsIndex   bool // the batch's records may have their expiry in an index
	writesIndex  bool // the batch's writes put their expiry there
	namesIndex   bool // some command names an index, in a script that runs on any version
	sharesScript bool // several operations may go into one script
}

// prepareRoute returns the route for a batch. If the server evicts, it also makes the batch's namespaces use their index.
func prepareRoute(v *view, namespaces []*namespace) route {
	r := route{incarnation: v.incarnation, writesIndex: v.eviction == evictsVolatile}
	for _, n := range namespaces {
		if r.writesIndex {
			n.useIndex()
		}
		if r.writesIndex || n.indexed.Load() {
			r.readsIndex = true
		}
	}
	return r
}

// exchange answers a batch in one round trip, or in more if the server turns out to be old or sharded, or refuses a bare claim.
// It reports false if running work may have got an answer that the route's replicas have not confirmed.
func (p *primary) exchange(ctx context.Context, r route, ops []*storekit.Op) (isConfirmed bool) {
	s := p.store
	isConfirmed = true
	for unanswered := ops; len(unanswered) > 0; {
		r.dialect = p.dialect()
		wasSharded := s.sharded.Load()
		r.namesIndex = slices.ContainsFunc(unanswered, r.isIndexed)
		// Operations can share a script only where all keys are on one server.
		r.sharesScript = s.cluster == nil && !wasSharded
		isPartConfirmed := p.sendBatch(ctx, r, unanswered)
		isConfirmed = isConfirmed && isPartConfirmed
		if r.namesIndex && !wasSharded && slices.ContainsFunc(unanswered, func(op *storekit.Op) bool { return isCrossSlot(op.Err) }) {
			s.sharded.Store(true)
			continue
		}
		unanswered = p.learnDialect(r.dialect, unanswered)
	}
	for _, op := range ops {
		// ASK means that the key's slot is being moved, and only the cluster's client can follow the redirection.
		// That client cannot wait for replicas, so a call that needs one keeps its error.
		if s.cluster != nil && isAsk(op.Err) && (r.replicas == 0 || !s.needsReplica(op, errMarkerRefused)) {
			command := s.command(ctx, r, op)
			_ = s.cluster.Process(ctx, command)
			answer(op, replyOf(command))
			isConfirmed = isConfirmed && r.replicas == 0
		}
		if op.Err != nil {
			op.Err = p.explain(op.Err)
		}
	}
	return isConfirmed
}

// mayChangeList reports whether op may put its record into a list, or take it out.
func mayChangeList(op *storekit.Op) bool {
	if op.Kind == storekit.Get || op.Kind == storekit.Fence || !namesList(op.Key) {
		return false
	}
	// An open task is in its list already. So most of a task's writes need not touch the set, and cost no more than any swap.
	// A patch has only the head, which does not show whether the task is open. But no write opens a closed one.
	wasOpen := record.IsOpenTask(op.Old) || op.Patch != nil && record.IsTask(op.Old)
	staysListed := op.TTL == backend.Forever && wasOpen
	return !staysListed
}

// isIndexed reports whether op needs the scripts of eviction.go, and not those of the dialect.
func (r route) isIndexed(op *storekit.Op) bool { return r.readsIndex || mayChangeList(op) }

// command returns one command for ops. If there are several, they must be a group from [route.splitShared].
func (s *Store) command(ctx context.Context, r route, ops ...*storekit.Op) goredis.Cmder {
	switch {
	case ops[0].Patch != nil:
		return s.patchCommand(ctx, r, ops[0])
	case r.isIndexed(ops[0]):
		return s.indexedCommand(ctx, r, ops...)
	case len(ops) > 1:
		return r.dialect.swapAll(ctx, ops)
	default:
		return r.dialect.command(ctx, ops[0])
	}
}

func (p *primary) sendBatch(ctx context.Context, r route, ops []*storekit.Op) (isConfirmed bool) {
	s := p.store
	singles, groups := ops, [][]*storekit.Op(nil)
	if r.sharesScript && len(ops) > 1 {
		singles, groups = r.splitShared(ops)
	}
	commands := make([]goredis.Cmder, 0, len(singles)+len(groups))
	for _, op := range singles {
		commands = append(commands, s.command(ctx, r, op))
	}
	for _, group := range groups {
		commands = append(commands, s.command(ctx, r, group...))
	}
	unconfirmed := p.roundTrip(ctx, r, ops, commands)
	// The marker is named after the first key. Halving the batch confines a refusal to the keys that are at fault.
	if half := len(ops) / 2; half > 0 && errors.Is(unconfirmed, errMarkerRefused) {
		isFirstConfirmed := p.sendBatch(ctx, r, ops[:half])
		isSecondConfirmed := p.sendBatch(ctx, r, ops[half:])
		return isFirstConfirmed && isSecondConfirmed
	}
	for i, op := range singles {
		answer(op, replyOf(commands[i]))
	}
	isConfirmed = true
	for i, group := range groups {
		isGroupConfirmed := p.answerShared(ctx, r, group, replyOf(commands[len(singles)+i]))
		isConfirmed = isConfirmed && isGroupConfirmed
	}
	if unconfirmed == nil {
		return isConfirmed
	}
	for _, op := range ops {
		if errors.Is(op.Err, errUnusualReply) {
			continue // it is sent again, and is confirmed then
		}
		if s.needsReplica(op, unconfirmed) || errors.Is(op.Err, errNotRun) {
			answer(op, unconfirmed)
		}
	}
	return false
}

// splitShared groups the operations that can go into one script. Each group has at least two.
func (r route) splitShared(ops []*storekit.Op) (singles []*storekit.Op, groups [][]*storekit.Op) {
	var indexed, swaps []*storekit.Op
	add := func(part []*storekit.Op, op *storekit.Op) []*storekit.Op {
		if part == nil {
			part = make([]*storekit.Op, 0, len(ops))
		}
		return append(part, op)
	}
	for _, op := range ops {
		switch {
		case op.Patch != nil:
			singles = add(singles, op)
		case op.Kind != storekit.Fence && r.isIndexed(op):
			indexed = add(indexed, op)
		case op.Kind == storekit.Swap && r.dialect.swapMany != "":
			swaps = add(swaps, op)
		default:
			singles = add(singles, op)
		}
	}
	for _, group := range [...][]*storekit.Op{indexed, swaps} {
		if len(group) > 1 {
			groups = append(groups, group)
		} else {
			singles = append(singles, group...)
		}
	}
	return singles, groups
}

// answerShared gives each of ops its part of the reply to their shared script.
// It reports false if it has had to send them again, and the replicas have not confirmed that.
func (p *primary) answerShared(ctx context.Context, r route, ops []*storekit.Op, reply any) (isConfirmed bool) {
	if replies, ok := reply.([]any); ok && len(replies) == len(ops) {
		for i, op := range ops {
			answer(op, replies[i])
		}
		return true
	}
	// The server refuses the whole script if it forbids one key, or keeps them on several shards.
	if err, _ := reply.(error); goredis.IsPermissionError(err) || isCrossSlot(err) {
		r.sharesScript = false
		return p.sendBatch(ctx, r, ops)
	}
	for _, op := range ops {
		answer(op, reply)
	}
	return true
}

// roundTrip runs the commands for ops. Each command gets its own reply or error.
// An error from roundTrip itself means that the replicas may lack the writes.
func (p *primary) roundTrip(ctx context.Context, r route, ops []*storekit.Op, commands []goredis.Cmder) error {
	switch {
	case r.replicas > 0 && !areDeletes(ops):
		return p.runReplicated(ctx, r, ops[0].Key, commands)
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
	if claim, ok := command.(*goredis.RawCmd); ok {
		return replyOfBareClaim(claim)
	}
	value, err := command.(*goredis.Cmd).Result()
	switch {
	case err == nil && value == nil:
		return errNotRun // a hook has swallowed the command, which must not look like the nil reply
	case err == nil || err == goredis.Nil: //nolint:errorlint // a failed Sentinel lookup wraps Nil, and is no win
		return value
	}
	return err
}

// answer turns a reply into the answer to op. A bare SET replies nil if it wrote, and a script replies 1.
// Both reply with the standing value if they did not write.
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
	case []byte:
		op.Current = reply
	case error:
		op.Err = reply
	default:
		op.Err = unexpectedReply(reply)
	}
}
