/* Prints what is said in a sound file of up to 30 s at 16 kHz, with no Python or PyTorch in the process.

     python examples/package_whisper.py whisper.lbp
     latebind runtime -o runtime
     apt install libsndfile1-dev
     cc examples/transcribe.c -Iruntime/include -Lruntime/lib -llatebind -lsndfile -o transcribe
     LD_LIBRARY_PATH=runtime/lib ./transcribe whisper.lbp speech.wav
*/
#include <latebind/package.h>
#include <sndfile.h>
#include <stdio.h>
#include <stdlib.h>

enum { RATE = 16000, MOST_SAMPLES = 30 * RATE };

static int fail(const char* file, const char* cause) {
  fprintf(stderr, "%s: %s\n", file, cause);
  return 1;
}

int main(int argc, char** argv) {
  if (argc != 3) return fail("usage", "transcribe whisper.lbp speech.wav");
  SF_INFO info = {0};
  SNDFILE* file = sf_open(argv[2], SFM_READ, &info);
  if (!file) return fail(argv[2], sf_strerror(NULL));
  if (info.samplerate != RATE) return fail(argv[2], "Whisper needs 16,000 samples a second");

  /* One more than fits, since a header that was written to a pipe does not have the true length. */
  float* sound = calloc((MOST_SAMPLES + 1) * sizeof(float), info.channels);
  if (!sound) return fail(argv[2], "out of memory");
  const sf_count_t samples = sf_readf_float(file, sound, MOST_SAMPLES + 1);
  sf_close(file);
  if (samples > MOST_SAMPLES) return fail(argv[2], "the sound is longer than 30 s");

  lbp_package* package;
  if (lbp_load(argv[1], 0, &package)) return fail(argv[1], lbp_last_error());
  const lbp_tensor input = {sound, LBP_FLOAT32, 2, {samples, info.channels}, NULL};
  lbp_results* results;
  if (lbp_run(package, &input, 1, &results)) return fail(argv[1], lbp_last_error());
  printf("%.*s\n", (int)results->tensors[0].sizes[0], (const char*)results->tensors[0].data);

  lbp_free_results(results);
  lbp_free(package);
  free(sound);
  return 0;
}
