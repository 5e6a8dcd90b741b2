// Consumer publishes 100 orders to NATS JetStream, a fifth of them twice, and bills
// each once, although the first attempt at every tenth fails. Start `nats-server -js`
// first. It uses the server in NATS_URL or on this machine, and the store in DEDUP_URL or memory.
package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/mq"
	"github.com/dedup/dedup/mq/dedupnats"
)

const orders = 100

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, cmp.Or(os.Getenv("NATS_URL"), nats.DefaultURL), cmp.Or(os.Getenv("DEDUP_URL"), "memory://"), os.Stdout)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "consumer:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, natsURL, storeURL string, out io.Writer) error {
	guard, err := dedup.Open(ctx, storeURL)
	if err != nil {
		return err
	}
	defer guard.Close()
	conn, err := nats.Connect(natsURL)
	if err != nil {
		return fmt.Errorf("%w; start `nats-server -js`, or set NATS_URL", err)
	}
	defer conn.Close()
	js, err := jetstream.New(conn)
	if err != nil {
		return err
	}
	stream, err := js.CreateStream(ctx, jetstream.StreamConfig{Name: "dedup_example_" + rand.Text(), Storage: jetstream.MemoryStorage})
	if err != nil {
		return err
	}
	name := stream.CachedInfo().Config.Name
	defer func() { _ = js.DeleteStream(context.WithoutCancel(ctx), name) }()

	const published = orders + orders/5
	for i := range published {
		id := fmt.Sprint("order-", i%orders)
		if _, err := js.PublishMsg(ctx, &nats.Msg{Subject: name, Data: []byte(id), Header: nats.Header{mq.IDHeader: {id}}}); err != nil {
			return err
		}
	}
	from, err := stream.CreateConsumer(ctx, jetstream.ConsumerConfig{Durable: "billing"})
	if err != nil {
		return err
	}

	var b billing
	err = dedupnats.Consume(untilDrained(ctx, stream), guard, from, b.bill, dedupnats.Config{Name: "billing"})
	fmt.Fprintf(out, "%d messages, %d failed attempts, %d orders billed\n", published, b.failed.Load(), b.billed.Load())
	return err
}

type billing struct {
	tried          sync.Map
	billed, failed atomic.Int64
}

// bill knows nothing of duplicates or acks.
func (b *billing) bill(_ context.Context, msg jetstream.Msg) error {
	order := string(msg.Data())
	_, isRetry := b.tried.LoadOrStore(order, true)
	if !isRetry && strings.HasSuffix(order, "7") {
		b.failed.Add(1)
		return errors.New("the card network timed out")
	}
	b.billed.Add(1)
	return nil
}

// untilDrained ends the example. A service would consume until it is told to stop.
func untilDrained(ctx context.Context, stream jetstream.Stream) context.Context {
	ctx, stop := context.WithCancel(ctx)
	go func() {
		defer stop()
		for {
			c, err := stream.Consumer(ctx, "billing")
			if err != nil || (c.CachedInfo().NumPending == 0 && c.CachedInfo().NumAckPending == 0) {
				return
			}
			time.Sleep(100 * time.Millisecond)
		}
	}()
	return ctx
}
