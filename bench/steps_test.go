package bench

import (
	"context"
	"crypto/rand"
	"fmt"
	"strconv"
	"testing"
	"time"

	"github.com/dedup/dedup"
)

// A stepLoad is a number of steps, and the size of the result of each.
type stepLoad struct{ steps, size int }

// fullJournal is as many steps as a call may have, with results that nearly use up its room.
var fullJournal = stepLoad{steps: 250, size: 1900}

func (l stepLoad) String() string { return fmt.Sprintf("%dx%dB", l.steps, l.size) }

// results returns a result for each step. They differ and are random, so that no store can compress them.
func (l stepLoad) results() [][]byte {
	results := make([][]byte, l.steps)
	for i := range results {
		results[i] = make([]byte, l.size)
		rand.Read(results[i])
	}
	return results
}

// runSteps makes a step for each of the results, one after another.
func runSteps(ctx context.Context, results [][]byte) error {
	for i, result := range results {
		_, err := dedup.Step(ctx, strconv.Itoa(i), func(context.Context, dedup.StepInfo) ([]byte, error) { return result, nil })
		if err != nil {
			return err
		}
	}
	return nil
}

func stepsInDo(g *dedup.Guard, results [][]byte) call {
	work := func(ctx context.Context) error { return runSteps(ctx, results) }
	return func(ctx context.Context, key string) error { return expect(g.Once(ctx, key, work, dedup.Resumable())) }
}

func stepsInTask(b *testing.B, g *dedup.Guard, results [][]byte) call {
	task, err := dedup.NewTask(g, "steps", func(ctx context.Context, _ string) (bool, error) { return true, runSteps(ctx, results) })
	must(b, err)
	return func(ctx context.Context, key string) error {
		r, err := task.Do(ctx, key, "input")
		return expect(r.Ran, err)
	}
}

// recordForEachStep claims the call, and then claims and records each step under a key of its own.
func (f *redisField) recordForEachStep(results [][]byte) call {
	once := func(ctx context.Context, key string, result []byte, work func() error) error {
		me := owner()
		if err := expect(f.client.SetNX(ctx, key, me, ttl).Result()); err != nil {
			return err
		}
		if err := work(); err != nil {
			return err
		}
		return expect(recordScript.Run(ctx, f.client, []string{key}, me, result, (24 * time.Hour).Milliseconds()).Bool())
	}
	return func(ctx context.Context, key string) error {
		return once(ctx, key, nil, func() error {
			for i, result := range results {
				if err := once(ctx, key+":"+strconv.Itoa(i), result, func() error { return nil }); err != nil {
					return err
				}
			}
			return nil
		})
	}
}

// BenchmarkRedisManySteps shows whether the cost of a step grows with the steps before it.
func BenchmarkRedisManySteps(b *testing.B) {
	for _, load := range []stepLoad{fullJournal, {steps: 250, size: 20}, {steps: 25, size: 1900}, {steps: 10, size: 45_000}} {
		b.Run(load.String(), func(b *testing.B) {
			f, results := onRedis(b), load.results()
			f.mostCallers = 1
			f.add("a record for each step", f.recordForEachStep(results))
			f.add("Resumable", stepsInDo(f.guard, results))
			f.add("Task.Do", stepsInTask(b, f.guard, results))
			f.compare()
		})
	}
}
