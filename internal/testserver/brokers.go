package testserver

import (
	"fmt"
	"net"
	"testing"
)

// StartNATS starts a server with JetStream.
func StartNATS(t testing.TB) *Server {
	t.Helper()
	port := reservePort(t)
	s := (&Server{Addr: addr(port)}).launch(t, program{debian: "nats-server", argv: []string{
		"nats-server", "-js", "-sd", "data", "-a", loopback, "-p", fmt.Sprint(port),
	}})
	awaitPort(t, "NATS", port)
	return s
}

// This is the package's own script. The one on the PATH switches to the system's installation.
const rabbitServer = "/usr/lib/rabbitmq/bin/rabbitmq-server"

// Erlang would start an epmd that outlives it. Under systemd, the script gives way to the server's own process.
const rabbitScript = `export HOME=$PWD ERL_EPMD_ADDRESS=` + loopback + ` ERL_EPMD_PORT=$1 RABBITMQ_DIST_PORT=$2 \
	RABBITMQ_NODENAME=dedup@localhost RABBITMQ_CONFIG_FILE=$PWD/rabbitmq.conf RABBITMQ_ENABLED_PLUGINS_FILE=$PWD/plugins \
	RABBITMQ_MNESIA_BASE=$PWD/data RABBITMQ_LOG_BASE=$PWD/log RABBITMQ_LOGS=- RUNNING_UNDER_SYSTEMD=true \
	RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS='-start_epmd false +sbwt none -kernel inet_dist_use_interface {127,0,0,1}'
setpriv --pdeathsig=KILL epmd &
until epmd -names; do sleep 0.1; done
exec ` + rabbitServer

// StartRabbitMQ starts a server, on which the user is guest with the password guest.
func StartRabbitMQ(t testing.TB) *Server {
	t.Helper()
	port := reservePort(t)
	s := (&Server{Addr: addr(port)}).launch(t, program{
		debian: "rabbitmq-server", requires: []string{rabbitServer},
		argv:  []string{"sh", "-c", rabbitScript, "sh", fmt.Sprint(reservePort(t)), fmt.Sprint(reservePort(t))},
		files: map[string]string{"plugins": "[].", "rabbitmq.conf": "listeners.tcp.1 = " + addr(port) + "\n"},
	})
	awaitPort(t, "RabbitMQ", port)
	return s
}

func awaitPort(t testing.TB, name string, port int) {
	t.Helper()
	Eventually(t, name, func() error {
		conn, err := net.Dial("tcp", addr(port))
		if err != nil {
			return err
		}
		return conn.Close()
	})
}
