// Shop serves a checkout page on loopback, with an unprotected Pay button and one
// for each mode of deduphttp. It uses memory unless DEDUP_URL names another store.
package main

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"time"

	"github.com/dedup/dedup"
)

func main() {
	port := flag.Int("port", 8080, "the port on 127.0.0.1; 0 takes a free one")
	window := flag.Duration("window", 2*time.Second, "the window of the request lock")
	flag.Parse()
	log.SetFlags(0)
	err := run(*port, *window) // returns only if it fails
	log.Fatal(err)
}

func run(port int, window time.Duration) error {
	guard, err := dedup.Open(context.Background(), cmp.Or(os.Getenv("DEDUP_URL"), "memory://"), dedup.WithLockTTL(window))
	if err != nil {
		return err
	}
	defer guard.Close()
	listener, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", port))
	if err != nil {
		return fmt.Errorf("%w; choose another with -port", err)
	}
	fmt.Printf("Open http://%s\n", listener.Addr())
	server := &http.Server{Handler: newShop(guard), ReadTimeout: time.Minute}
	return server.Serve(listener)
}
