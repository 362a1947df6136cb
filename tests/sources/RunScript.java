import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.StringTokenizer;
import latebind.Model;
import latebind.Tensor;

/** As run_script.c, through JNI. It then misuses the binding, which must throw. */
public class RunScript {
  interface Action {
    void run() throws Exception;
  }

  static Tensor read(StringTokenizer words) {
    boolean isLong = Integer.parseInt(words.nextToken()) == Tensor.Type.INT64.ordinal();
    long[] shape = new long[Integer.parseInt(words.nextToken())];
    int count = 1;
    for (int dim = 0; dim < shape.length; ++dim) count *= shape[dim] = Long.parseLong(words.nextToken());
    long[] longs = new long[count];
    float[] floats = new float[count];
    for (int n = 0; n < count; ++n) longs[n] = (long) (floats[n] = Float.parseFloat(words.nextToken()));
    return isLong ? Tensor.of(longs, shape) : Tensor.of(floats, shape);
  }

  static String text(Tensor[] tensors) {
    StringBuilder line = new StringBuilder().append(tensors.length);
    for (Tensor x : tensors) {
      line.append(" " + x.getType().ordinal() + " " + x.getShape().length);
      for (long size : x.getShape()) line.append(" " + size);
      if (x.getType() == Tensor.Type.INT64) for (long each : x.toLongs()) line.append(" " + each);
      else for (float each : x.toFloats()) line.append(" " + each);
    }
    return line.toString();
  }

  static void expect(Class<?> kind, Action action) {
    try {
      action.run();
    } catch (Exception error) {
      if (kind.isInstance(error)) return;
    }
    throw new AssertionError("expected " + kind);
  }

  public static void main(String[] arguments) throws IOException {
    Model[] contexts = {Model.load(arguments[0], 0), null};
    try (Model parent = Model.load(ByteBuffer.wrap(Files.readAllBytes(Path.of(arguments[0]))), 2)) {
      contexts[1] = parent.newContext(); // It outlives its parent.
    }
    for (String line : Files.readAllLines(Path.of(arguments[1]))) {
      StringTokenizer words = new StringTokenizer(line);
      Model model = contexts[Integer.parseInt(words.nextToken())];
      String method = words.nextToken();
      Tensor[] inputs = new Tensor[Integer.parseInt(words.nextToken())];
      for (int n = 0; n < inputs.length; ++n) inputs[n] = read(words);
      try {
        if (method.equals("reset")) model.reset();
        else System.out.println(text(model.call(method, inputs)));
      } catch (RuntimeException error) {
        System.out.println("error: " + error.getMessage().lines().findFirst().get());
      }
    }
    expect(IOException.class, () -> Model.load(arguments[1], 0));
    expect(IllegalArgumentException.class, () -> contexts[0].run());
    expect(IllegalArgumentException.class, () -> contexts[0].call("no such method"));
    expect(IllegalArgumentException.class, () -> Tensor.of(new float[3], 2, 2));
    for (Model each : contexts) each.close();
    contexts[0].close();
    expect(IllegalStateException.class, () -> contexts[0].run());
  }
}
