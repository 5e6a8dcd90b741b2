package bench

import (
	"context"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	goredis "github.com/redis/go-redis/v9"

	"github.com/dedup/dedup/mq/dedupwatermill"
)

// BenchmarkWatermill calls a handler through its middleware as a router does, with no broker. Only the
// last two contenders record the outputs, so the first loses a message in a crash, and an output if its publish fails.
func BenchmarkWatermill(b *testing.B) {
	for _, size := range []struct {
		name     string
		payloads [][]byte
	}{
		{"NoOutputs", nil},
		{"SmallOutputs", [][]byte{result, result}},
		{"400KiB", [][]byte{make([]byte, 400<<10)}},
	} {
		b.Run(size.name, func(b *testing.B) {
			handler := message.HandlerFunc(func(msg *message.Message) (outputs []*message.Message, _ error) {
				for _, payload := range size.payloads {
					outputs = append(outputs, message.NewMessageWithContext(msg.Context(), msg.UUID, payload))
				}
				return outputs, nil
			})
			routed := routedContext(b)
			through := func(middleware message.HandlerMiddleware) call {
				handle := middleware(handler)
				return func(_ context.Context, key string) error {
					ctx, cancel := context.WithCancel(routed) // as a subscriber does
					defer cancel()
					outputs, err := handle(message.NewMessageWithContext(ctx, key, result))
					return expect(len(outputs) == len(size.payloads), err)
				}
			}
			f := onRedis(b)
			f.add("SetNX", through(skipIfSeen(f.client)))
			f.add("SetNX, then a script with outputs", through(claimAndRecord(f.client)))
			f.add("dedupwatermill", through(dedupwatermill.Middleware(f.guard, "billing")))
			f.compare()
		})
	}
}

func skipIfSeen(client *goredis.Client) message.HandlerMiddleware {
	return func(next message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			isFirst, err := client.SetNX(msg.Context(), msg.UUID, 1, ttl).Result()
			if !isFirst {
				return nil, err
			}
			return next(msg)
		}
	}
}

// claimAndRecord does the least that a first delivery needs if its outputs are to be kept.
func claimAndRecord(client *goredis.Client) message.HandlerMiddleware {
	return func(next message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			ctx, me := msg.Context(), owner()
			if err := expect(client.SetNX(ctx, msg.UUID, me, ttl).Result()); err != nil {
				return nil, err
			}
			outputs, err := next(msg)
			if err != nil {
				return nil, err
			}
			var kept []byte
			for _, output := range outputs {
				kept = append(append(kept, output.UUID...), output.Payload...)
			}
			return outputs, expect(recordScript.Run(ctx, client, []string{msg.UUID}, me, kept, ttl.Milliseconds()).Bool())
		}
	}
}

// routedContext returns a context with the values that only a router can give a message.
func routedContext(b *testing.B) (routed context.Context) {
	broker := gochannel.NewGoChannel(gochannel.Config{Persistent: true}, nil)
	router := message.NewDefaultRouter(nil)
	router.AddConsumerHandler("charge", "orders", broker, func(msg *message.Message) error {
		routed = context.WithoutCancel(msg.Context())
		return broker.Close() // which ends the router
	})
	must(b, broker.Publish("orders", message.NewMessage("m1", nil)))
	must(b, router.Run(b.Context()))
	return routed
}
