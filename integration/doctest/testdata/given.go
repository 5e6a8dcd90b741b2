// Package given has the imports and names that the docs' snippets take for granted.
package given

import (
	"context"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"html/template"
	"log"
	"log/slog"
	"net/http"
	"os"
	"testing"
	"time"

	"connectrpc.com/connect"
	"github.com/IBM/sarama"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go/jetstream"
	amqp "github.com/rabbitmq/amqp091-go"
	goredis "github.com/redis/go-redis/v9"
	"github.com/twmb/franz-go/pkg/kgo"
	"google.golang.org/grpc"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend/redis"
	"github.com/dedup/dedup/dedupotel"
	"github.com/dedup/dedup/deduptest"
	"github.com/dedup/dedup/inbox"
	"github.com/dedup/dedup/middleware/dedupconnect"
	"github.com/dedup/dedup/middleware/dedupgrpc"
	"github.com/dedup/dedup/middleware/deduphttp"
	"github.com/dedup/dedup/mq"
	"github.com/dedup/dedup/mq/dedupkafka"
	"github.com/dedup/dedup/mq/dedupnats"
	"github.com/dedup/dedup/mq/deduprabbit"
	"github.com/dedup/dedup/mq/dedupredis"
	"github.com/dedup/dedup/mq/dedupsarama"
	"github.com/dedup/dedup/mq/dedupwatermill"
)

var (
	ctx    context.Context
	guard  *dedup.Guard
	client *goredis.Client

	url, transferID, account string
	amount                   int

	server                       *http.Server
	page                         *template.Template
	mux                          *http.ServeMux
	checkout                     *deduphttp.Form
	sendCode, placeOrder, charge http.Handler
	onEvent                      http.Handler
	verifySignature              func(http.Handler) http.Handler
	normalize                    func(string) string
	userID, eventID              func(*http.Request) string

	pay                            func(context.Context) error
	sendSMS, export                func(context.Context, string) error
	reserve                        func(context.Context, string) (string, error)
	sendInvoice                    func(context.Context, []byte) error
	errCardDeclined, errMailerBusy error
	payments                       *dedup.Task[Payment, int64]
	provider                       *fakeProvider
	newFakeProvider                func() *fakeProvider
	mailer                         interface {
		Send(ctx context.Context, order int64) (string, error)
	}

	callerID     func(context.Context) string
	signIn       connect.Interceptor
	authenticate grpc.UnaryServerInterceptor
	pb           struct{ Orders_Place_FullMethodName string }

	pool         *pgxpool.Pool
	box          *inbox.Inbox[pgx.Tx]
	js           jetstream.JetStream
	jsConsumer   jetstream.Consumer
	conn         *amqp.Connection
	brokers      []string
	producer     *kgo.Client
	onMsg        func(context.Context, jetstream.Msg) error
	onDelivery   func(context.Context, amqp.Delivery) error
	onRecord     func(context.Context, *kgo.Record) error
	onMessage    func(context.Context, *sarama.ConsumerMessage) error
	router       *message.Router
	poisonQueue  message.HandlerMiddleware
	retry        middleware.Retry
	saramaConfig *sarama.Config
	onEntry      func(context.Context, goredis.XMessage) error
)

type fakeProvider struct {
	Charge  func(ctx context.Context, key string, cents int64) (string, error)
	Void    func(ctx context.Context, key string) error
	Charges int
}

type Payment struct{ Cents int64 }

// These are what a scenario of deduptest.Crashes is given.
var (
	t       *testing.T
	survive func(func(*dedup.Guard))
)
