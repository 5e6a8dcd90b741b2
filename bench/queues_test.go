package bench

import (
	"context"
	"errors"
	"sync"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/redis/go-redis/v9"

	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/mq"
	"github.com/dedup/dedup/mq/deduprabbit"
	"github.com/dedup/dedup/mq/dedupredis"
)

// This file has consumers of RabbitMQ and of Redis Streams, each beside a hand-written one that dedups too.
// Their handlers are empty, and their configuration is the default.

// These are the defaults of mq.Config, which the hand-written consumers have too.
const (
	handlers       = 8
	singlePrefetch = 2 * handlers
)

// A load is the backlog of one turn.
type load struct {
	name           string
	messages, size int
}

var loads = []load{{"100B", 10_000, 100}, {"100KB", 1000, 100_000}}

func (l load) consumer(name string, consume func(context.Context, *meter) error) consumer {
	return consumer{name, l.messages, distinctOf(l.messages), consume}
}

func countOne[M any](m *meter) func(context.Context, M) error {
	return func(context.Context, M) error { return m.count() }
}

func countAll[M any](m *meter) func(context.Context, []M) error {
	return func(_ context.Context, batch []M) error { return m.countMany(len(batch)) }
}

// handleSideBySide has a pool of goroutines handle messages, until the channel is closed.
func handleSideBySide[M any](messages <-chan M, handle func(M) error) error {
	errs := make([]error, handlers)
	var wg sync.WaitGroup
	for i := range errs {
		wg.Go(func() {
			for message := range messages {
				errs[i] = errors.Join(errs[i], handle(message))
			}
		})
	}
	wg.Wait()
	return errors.Join(errs...)
}

func BenchmarkStreamOnRabbitMQ(b *testing.B) {
	f := onRedis(b)
	conn, err := amqp.Dial("amqp://guest:guest@" + testserver.StartRabbitMQ(b).Addr)
	must(b, err)
	defer conn.Close()
	q := rabbitQueue{conn, newSetNXDeduper(b, f.client)}
	config := deduprabbit.Config{Name: "c"}
	for _, l := range loads {
		reset := func() {
			f.reset()
			q.refill(b, l)
		}
		b.Run(l.name+"/singles", func(b *testing.B) {
			race(b, reset, l.consumer("SetNX, then a script", q.singlesByHand), l.consumer("Guard", func(ctx context.Context, m *meter) error {
				return deduprabbit.Consume(ctx, f.guard, conn, "orders", countOne[amqp.Delivery](m), config)
			}))
		})
		b.Run(l.name+"/batches", func(b *testing.B) {
			race(b, reset, l.consumer("SetNX, then a script, pipelined", q.batchesByHand), l.consumer("Guard", func(ctx context.Context, m *meter) error {
				return deduprabbit.ConsumeBatch(ctx, f.guard, conn, "orders", countAll[amqp.Delivery](m), config)
			}))
		})
	}
}

// A rabbitQueue is a classic queue named orders.
type rabbitQueue struct {
	conn   *amqp.Connection
	byHand setNXDeduper
}

func (q rabbitQueue) refill(b *testing.B, l load) {
	channel, err := q.conn.Channel()
	must(b, err)
	defer channel.Close()
	must(b, errOf(channel.QueueDelete("orders", false, false, false)))
	must(b, errOf(channel.QueueDeclare("orders", true, false, false, false, nil)))
	must(b, channel.Confirm(false))
	body := make([]byte, l.size)
	var last *amqp.DeferredConfirmation
	for i := range l.messages {
		last, err = channel.PublishWithDeferredConfirm("", "orders", false, false, amqp.Publishing{MessageId: idAt(i), Body: body})
		must(b, err)
	}
	must(b, expect(last.Wait(), nil))
}

// subscribe gives use the queue's deliveries, which end with ctx.
func (q rabbitQueue) subscribe(ctx context.Context, prefetch int, use func(<-chan amqp.Delivery) error) error {
	channel, err := q.conn.Channel()
	if err != nil {
		return err
	}
	defer channel.Close()
	if err := channel.Qos(prefetch, 0, false); err != nil {
		return err
	}
	deliveries, err := channel.ConsumeWithContext(ctx, "orders", "", false, false, false, false, nil)
	if err != nil {
		return err
	}
	return use(deliveries)
}

func (q rabbitQueue) singlesByHand(ctx context.Context, m *meter) error {
	work := context.WithoutCancel(ctx)
	return q.subscribe(ctx, singlePrefetch, func(deliveries <-chan amqp.Delivery) error {
		return handleSideBySide(deliveries, func(message amqp.Delivery) error {
			if err := q.byHand.once(work, message.MessageId, m.count); err != nil {
				return err
			}
			return message.Ack(false)
		})
	})
}

// batchesByHand takes as a batch whatever has arrived, and acknowledges it all at once.
func (q rabbitQueue) batchesByHand(ctx context.Context, m *meter) error {
	work := context.WithoutCancel(ctx)
	return q.subscribe(ctx, 2*batchSize, func(deliveries <-chan amqp.Delivery) error {
		arrived := make(chan amqp.Delivery, 2*batchSize)
		go func() {
			defer close(arrived)
			for message := range deliveries {
				arrived <- message
			}
		}()
		for last := range arrived {
			keys := []string{last.MessageId}
			for len(keys) < batchSize && len(arrived) > 0 {
				last = <-arrived
				keys = append(keys, last.MessageId)
			}
			if err := q.byHand.onceBatch(work, keys, m.countMany); err != nil {
				return err
			}
			if err := last.Ack(true); err != nil {
				return err
			}
		}
		return nil
	})
}

func BenchmarkStreamOnRedisStreams(b *testing.B) {
	f, broker := onRedis(b), onRedis(b)
	s := redisStream{broker.client, newSetNXDeduper(b, f.client)}
	config := dedupredis.Config{Name: "c"}
	for _, l := range loads {
		s.refill(b, l)
		reset := func() {
			f.reset()
			must(b, s.client.XGroupDestroy(b.Context(), "orders", "c").Err())
			must(b, s.client.XGroupCreate(b.Context(), "orders", "c", "0").Err())
		}
		b.Run(l.name+"/singles", func(b *testing.B) {
			race(b, reset, l.consumer("SetNX, then a script", s.singlesByHand), l.consumer("Guard", func(ctx context.Context, m *meter) error {
				return dedupredis.Consume(ctx, f.guard, s.client, "orders", countOne[redis.XMessage](m), config)
			}))
		})
		b.Run(l.name+"/batches", func(b *testing.B) {
			race(b, reset, l.consumer("SetNX, then a script, pipelined", s.batchesByHand), l.consumer("Guard", func(ctx context.Context, m *meter) error {
				return dedupredis.ConsumeBatch(ctx, f.guard, s.client, "orders", countAll[redis.XMessage](m), config)
			}))
		})
	}
}

// A redisStream is named orders, and has the group c.
type redisStream struct {
	client *redis.Client
	byHand setNXDeduper
}

func (s redisStream) refill(b *testing.B, l load) {
	body := make([]byte, l.size)
	pipeline := s.client.Pipeline()
	pipeline.Del(b.Context(), "orders")
	for i := range l.messages {
		pipeline.XAdd(b.Context(), &redis.XAddArgs{Stream: "orders", Values: []any{mq.IDHeader, idAt(i), "body", body}})
	}
	must(b, errOf(pipeline.Exec(b.Context())))
}

// readAll gives use up to count entries at a time, until none is left.
func (s redisStream) readAll(ctx context.Context, count int64, use func([]redis.XMessage) error) error {
	args := &redis.XReadGroupArgs{Group: "c", Consumer: "me", Streams: []string{"orders", ">"}, Count: count, Block: -1}
	for {
		streams, err := s.client.XReadGroup(ctx, args).Result()
		if errors.Is(err, redis.Nil) {
			return nil
		}
		if err != nil {
			return err
		}
		if err := use(streams[0].Messages); err != nil {
			return err
		}
	}
}

func (s redisStream) singlesByHand(ctx context.Context, m *meter) error {
	ctx = context.WithoutCancel(ctx)
	arrived := make(chan redis.XMessage, singlePrefetch)
	var readErr error
	go func() {
		defer close(arrived)
		readErr = s.readAll(ctx, singlePrefetch, func(entries []redis.XMessage) error {
			for _, entry := range entries {
				arrived <- entry
			}
			return nil
		})
	}()
	err := handleSideBySide(arrived, func(entry redis.XMessage) error {
		if err := s.byHand.once(ctx, entry.Values[mq.IDHeader].(string), m.count); err != nil {
			return err
		}
		return s.client.XAck(ctx, "orders", "c", entry.ID).Err()
	})
	return errors.Join(readErr, err)
}

func (s redisStream) batchesByHand(ctx context.Context, m *meter) error {
	ctx = context.WithoutCancel(ctx)
	return s.readAll(ctx, batchSize, func(entries []redis.XMessage) error {
		keys, ids := make([]string, len(entries)), make([]string, len(entries))
		for i, entry := range entries {
			keys[i], ids[i] = entry.Values[mq.IDHeader].(string), entry.ID
		}
		if err := s.byHand.onceBatch(ctx, keys, m.countMany); err != nil {
			return err
		}
		return s.client.XAck(ctx, "orders", "c", ids...).Err()
	})
}
