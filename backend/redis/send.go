package redis

import (
	"context"
	"errors"
	"fmt"
	"slices"

	goredis "github.com/redis/go-redis/v9"

	"github.com/dedup/dedup/backend/internal/batch"
)

var errNotRun = errors.New("the client did not run the command")

// send answers calls in one round trip.
func (s *Store) send(ctx context.Context, calls []*batch.Call) {
	singles, swaps := s.split(calls)
	commands := make([]goredis.Cmder, 0, len(singles)+1)
	for _, c := range singles {
		commands = append(commands, commandFor(ctx, c.Op))
	}
	if len(swaps) > 0 {
		commands = append(commands, swapMany(ctx, swaps))
	}
	err := s.roundTrip(ctx, calls[0].Key, s.replicasFor(calls), commands...)
	if half := len(calls) / 2; half > 0 && errors.Is(err, errMarkerRefused) {
		s.send(ctx, calls[:half])
		s.send(ctx, calls[half:])
		return
	}
	for i, c := range singles {
		c.Answer = answerOf(c.Kind, replyOf(commands[i]))
	}
	if err != nil {
		for _, c := range calls {
			if c.Kind != batch.Delete || errors.Is(c.Err, errNotRun) {
				c.Answer = batch.Answer{Err: err}
			}
		}
		return
	}
	if len(swaps) > 0 {
		s.answerSwaps(ctx, swaps, replyOf(commands[len(singles)]))
	}
}

// split picks the swaps that can share a script. That needs one server, and leaves
// out the calls whose order matters.
func (s *Store) split(calls []*batch.Call) (singles, swaps []*batch.Call) {
	fits := func(c *batch.Call) bool { return c.Kind == batch.Swap && !c.SharesKey }
	if s.cluster != nil || len(calls) == 1 || !slices.ContainsFunc(calls, fits) {
		return calls, nil
	}
	singles, swaps = make([]*batch.Call, 0, len(calls)), make([]*batch.Call, 0, len(calls))
	for _, c := range calls {
		if fits(c) {
			swaps = append(swaps, c)
		} else {
			singles = append(singles, c)
		}
	}
	return singles, swaps
}

func (s *Store) answerSwaps(ctx context.Context, swaps []*batch.Call, reply any) {
	if replies, ok := reply.([]any); ok && len(replies) == len(swaps) {
		for i, c := range swaps {
			c.Answer = answerOf(c.Kind, replies[i])
		}
		return
	}
	// The server refuses the whole script if it forbids one key, or keeps them on several shards.
	err, _ := reply.(error)
	refused := goredis.IsPermissionError(err) || goredis.HasErrorPrefix(err, "CROSSSLOT")
	for _, c := range swaps {
		c.Answer, c.SharesKey = answerOf(c.Kind, reply), true // which keeps it out of such a script
	}
	if refused {
		s.send(ctx, swaps)
	}
}

// replicasFor lets Deletes wait for none: a record that comes back lets no duplicate through.
func (s *Store) replicasFor(calls []*batch.Call) int {
	if slices.ContainsFunc(calls, func(c *batch.Call) bool { return c.Kind != batch.Delete }) {
		return s.minReplicas
	}
	return 0
}

// roundTrip runs commands whose keys are on the same server as key. Each gets its own
// reply or error. An error from roundTrip itself means that the replicas may lack them.
func (s *Store) roundTrip(ctx context.Context, key string, replicas int, commands ...goredis.Cmder) error {
	switch {
	case replicas > 0:
		return s.replicated(ctx, key, replicas, commands)
	case len(commands) == 1:
		_ = s.client.Process(ctx, commands[0])
	default:
		pipe := s.client.Pipeline()
		_ = pipe.BatchProcess(ctx, commands...)
		_, _ = pipe.Exec(ctx)
	}
	return nil
}

func commandFor(ctx context.Context, op batch.Op) *goredis.Cmd {
	switch op.Kind {
	case batch.Create:
		// With GET, a resent SET tells the winner that it won. SETNX would say no.
		return goredis.NewCmd(ctx, "set", op.Key, op.Value, "nx", "get", "px", millis(op.TTL))
	case batch.Swap:
		return goredis.NewCmd(ctx, "eval", swapScript, 1, op.Key, op.Old, op.Value, millis(op.TTL))
	case batch.Delete:
		return goredis.NewCmd(ctx, "eval", deleteScript, 1, op.Key, op.Old)
	default:
		return goredis.NewCmd(ctx, "eval", getScript, 1, op.Key)
	}
}

func swapMany(ctx context.Context, swaps []*batch.Call) *goredis.Cmd {
	args := append(make([]any, 0, 3+4*len(swaps)), "eval", swapManyScript, len(swaps))
	for _, c := range swaps {
		args = append(args, c.Key)
	}
	for _, c := range swaps {
		args = append(args, c.Old, c.Value, millis(c.TTL))
	}
	return goredis.NewCmd(ctx, args...)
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

func answerOf(kind batch.Kind, reply any) batch.Answer {
	switch reply := reply.(type) {
	case nil:
		return batch.Answer{Wrote: kind == batch.Create}
	case int64:
		return batch.Answer{Wrote: kind == batch.Swap}
	case string:
		return batch.Answer{Other: []byte(reply)}
	case error:
		return batch.Answer{Err: reply}
	default:
		return batch.Answer{Err: fmt.Errorf("unexpected reply of type %T", reply)}
	}
}
